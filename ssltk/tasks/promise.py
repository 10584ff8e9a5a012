"""How many of some images a classifier will get right, and how many of each class it will find."""

from typing import NamedTuple

import torch
from scipy.stats import beta
from torch import Tensor

from ssltk.tasks.classifier import UNFAMILIAR, Fitted

USUALLY_UNFAMILIAR, FEWEST_FOR_A_RECALL = 0.06, 5


class Promise(NamedTuple):
    accuracy: float
    interval: tuple[float, float]
    recall: list[float]
    """By class. NaN for one whose labels could not be tested."""


def promise(fitted: Fitted, probabilities: Tensor, strangeness: Tensor) -> Promise | None:
    """For the images that `Classifier.judge` gave these. Without any, it is the accuracy by cross-validation.

    Cross-validation on labels that were chosen for being hard measures how hard they are. The mean of calibrated
    confidences does not. Unfamiliar images, beyond the share that is usual, count as wrong.
    """
    if not fitted.tested.any():
        return None
    labels, right = fitted.labels[fitted.tested], (fitted.guesses == fitted.labels)[fitted.tested].double()
    classes, count = probabilities.shape[1], len(fitted.groups[fitted.tested].unique())
    recall = labels.bincount(right, classes) / labels.bincount(minlength=classes)
    if not len(probabilities):
        return Promise(float(right.mean()), interval_of(float(right.mean()), count), recall.tolist())

    confidences, guesses = probabilities.max(1)
    found = guesses.bincount(confidences.double(), classes)
    is_present = (guesses.bincount(minlength=classes) >= FEWEST_FOR_A_RECALL) & ~recall.isnan()
    recall = torch.where(is_present, found / probabilities.sum(0), recall).clamp(max=1)

    usual = min(max(fitted.unfamiliar_share, USUALLY_UNFAMILIAR), 0.5)
    familiar = min(float((strangeness <= UNFAMILIAR).double().mean()) / (1 - usual), 1)
    at_best, size = float(confidences.double().mean()), 1 / (1 / count + 1 / len(probabilities))
    interval = interval_of(familiar * at_best, size)[0], interval_of(at_best, size)[1]
    return Promise(familiar * at_best, interval, recall.tolist())


def interval_of(share: float, count: float) -> tuple[float, float]:
    """Clopper and Pearson's, at 95%, for a share of `count` independent trials."""
    right, wrong = share * count, (1 - share) * count
    low = float(beta.ppf(0.025, right, wrong + 1)) if right >= 1 else 0.0
    return low, float(beta.ppf(0.975, right + 1, wrong)) if wrong >= 1 else 1.0
