"""Mean average precision for images with several labels."""

import math
from statistics import fmean

import torch
from pydantic import PositiveInt
from torch import Tensor

from ssltk.contracts.context import Context
from ssltk.contracts.evaluator import Evaluator, Features, Scores
from ssltk.evaluators.probes import Probe


def average_precision(scores: Tensor, truth: Tensor, eleven_point: bool = False) -> float:
    """Of one class, whose `truth` is 1, 0, or -1 for an image to ignore."""
    from sklearn.metrics import average_precision_score, precision_recall_curve

    counted = truth >= 0
    arrays = truth[counted].numpy(), scores[counted].numpy()
    if not eleven_point:
        return float(average_precision_score(*arrays))
    precision, recall, _ = precision_recall_curve(*arrays)
    return fmean(precision[:-1][recall[:-1] >= level / 10].max() for level in range(11))


class Multilabel(Evaluator):
    """A logistic probe for each label, scored by mAP over the labels present. "difficult" ones are ignored.

    `eleven_point` gives VOC 2007's interpolated average precision.
    """

    needs = "label_sets"

    def __init__(self, context: Context, *, epochs: PositiveInt = 10, eleven_point: bool = False) -> None:
        self.epochs, self.eleven_point = epochs, eleven_point
        self._probe: Probe | None = None

    def score(self, train: Features, val: Features) -> Scores:
        if not self._probe or self._probe.train is not train:  # The verdict scores many parts of `val` by one fit.
            self._probe = Probe(train, _label_sets, len(train.class_names), self.epochs, self._mean_precision)
        logits, truth = self._probe.logits(val.vectors), _label_sets(val)
        scores = val.overall_and_by_domain(lambda mask: {"map": self._mean_precision(logits[mask], truth[mask])})
        return {**scores, "settings": {"penalty": self._probe.penalty}}

    def _mean_precision(self, logits: Tensor, truth: Tensor) -> float:
        present = torch.nonzero((truth == 1).any(0))[:, 0]
        values = [average_precision(logits[:, index], truth[:, index], self.eleven_point) for index in present]
        return fmean(values) if values else math.nan


def _label_sets(features: Features) -> Tensor:
    assert features.label_sets is not None
    return features.label_sets
