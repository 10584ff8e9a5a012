"""Several classes an image: a probability and a threshold for each class."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssltk.tasks.ridge import fit_ridge


class Tagger(nn.Module):
    """Features [images, dim] to each class's own probability [images, classes]."""

    thresholds: Tensor

    def __init__(self, linear: nn.Linear, thresholds: Tensor) -> None:
        super().__init__()
        self.linear = linear
        self.register_buffer("thresholds", thresholds)

    def forward(self, features: Tensor) -> Tensor:
        return self.linear(F.normalize(features)).sigmoid()


@dataclass
class FittedTagger:
    tagger: Tagger
    held_out: Tensor
    """[images, classes]: the probabilities from a fit without the image's fold."""
    average_precisions: list[float]
    """Of `held_out`. NaN for a class that under two images have, or lack."""


def fit_tagger(features: Tensor, marks: Tensor, folds: Tensor, unseen: Tensor) -> FittedTagger:
    """`marks` [images, classes] are 1 for present, 0 for absent and -1 for unsure. A threshold gives the best F1.

    `unseen` marks the images whose labels the encoder did not train on. The others are too easy to test by.
    """
    from sklearn.metrics import average_precision_score  # It is slow to import, and only this task needs it.

    shares = (marks == 1).sum(0) / (marks >= 0).sum(0).clamp(min=1)
    linear, scores = fit_ridge(F.normalize(features), marks.float().where(marks >= 0, shares), folds)
    thresholds, precisions = torch.full_like(shares, 0.5), []
    for index, column in enumerate(marks.T):
        tested = (column >= 0) & unseen
        truth = column[tested].numpy()
        is_testable = min(truth.sum(), len(truth) - truth.sum()) >= 2
        scale, shift = _platt(scores[tested, index].numpy(), truth) if is_testable else (8.0, -4.0)
        linear.weight[index] *= scale
        linear.bias[index] = scale * linear.bias[index] + shift
        scores[:, index] = (scale * scores[:, index] + shift).sigmoid()
        probabilities = scores[tested, index].numpy()
        precisions.append(float(average_precision_score(truth, probabilities)) if is_testable else math.nan)
        if is_testable:
            thresholds[index] = _best_threshold(probabilities, truth)
    return FittedTagger(Tagger(linear, thresholds), scores, precisions)


def _platt(scores: np.ndarray, truth: np.ndarray) -> tuple[float, float]:
    """The scale and shift that make logits of scores. A class that cannot be learned always gets its share."""
    from sklearn.linear_model import LogisticRegression

    spread = max(float(scores.std()), 1e-6)
    fit = LogisticRegression(C=10).fit(scores[:, None] / spread, truth)
    if fit.coef_.item() <= 0:
        return 0.0, math.log(truth.mean() / (1 - truth.mean()))
    return fit.coef_.item() / spread, fit.intercept_.item()


def _best_threshold(probabilities: np.ndarray, truth: np.ndarray) -> float:
    """Halfway between the last image that it takes and the first that it leaves."""
    from sklearn.metrics import precision_recall_curve

    precision, recall, cuts = precision_recall_curve(truth, probabilities)
    best = int((precision * recall / (precision + recall).clip(1e-12))[:-1].argmax())
    return float(cuts[best] + cuts[best - 1]) / 2 if best else 0.5
