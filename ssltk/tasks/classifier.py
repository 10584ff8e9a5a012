"""A linear classifier on features, whose confidences are calibrated by cross-validation."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from torch import Tensor, nn

from ssltk.tasks.logistic import fit_logistic

FOLDS = 5
RIDGE, LOGISTIC_PENALTY = 0.5, 0.01
LABELS_FOR_LOGISTIC, LABELS_FOR_ONE_FOLD = 500, 5000
ROWS_TO_CALIBRATE = 10_000
_LBFGS = {"maxiter": 30, "maxcor": 5}
IMPOSSIBLE = -1e4
"""The logit of a class that a fold does not have."""


class Classifier(nn.Module):
    """Features [images, dim] to logits [images, classes]. The features are scaled, centred and scaled again."""

    centre: Tensor
    weights: Tensor
    bias: Tensor

    def __init__(self, centre: Tensor, weights: Tensor, bias: Tensor) -> None:
        super().__init__()
        for name, value in (("centre", centre), ("weights", weights), ("bias", bias)):
            self.register_buffer(name, value.float())

    def forward(self, features: Tensor) -> Tensor:
        return _centred(features, self.centre) @ self.weights + self.bias


@dataclass
class Fitted:
    classifier: Classifier
    held_out: Tensor
    """[images, classes]: each labelled image's probabilities, from a classifier that saw neither it nor a copy."""
    judged: Tensor
    """[images], bool: whether that classifier knew the image's class."""
    distinct: Tensor
    """[images], bool: false where another image with the same label is a copy of it, and stands for both."""


Fit = Callable[[Tensor, Tensor, int], Classifier]


def fit_classifier(
    features: Tensor, labels: Tensor, classes: int, unlabelled: Tensor | None = None, groups: Tensor | None = None
) -> nn.Module:
    """The classifier that `predict` ships: a module from features [images, dim] to logits [images, classes].

    All are on the CPU. `labels` are indices. `unlabelled` [images, dim] are other images that it may learn from, and
    `groups` give each labelled image a number that its near-duplicates share.
    """
    return fit_calibrated(features, labels, classes, groups).classifier


def fit_calibrated(
    features: Tensor, labels: Tensor, classes: int, originals: Tensor | None = None, unseen: Tensor | None = None
) -> Fitted:
    """`labels` are indices, and every class has an image. `originals` give each image a number that its copies share.

    `unseen` marks the images whose labels the encoder did not train on. The others are too easy to calibrate by.
    """
    originals = torch.arange(len(labels)) if originals is None else originals
    _, pairs = (originals * classes + labels).unique(return_inverse=True)
    rows = torch.arange(len(labels))
    kept = torch.zeros(int(pairs.max()) + 1, dtype=torch.long).scatter_reduce(
        0, pairs, rows, "amin", include_self=False
    )
    features, labels, folds = features[kept], labels[kept], _folds(originals[kept], labels[kept])

    fit, logits = _cross_validate(features, labels, classes, folds)
    judged = logits.gather(1, labels[:, None])[:, 0] > IMPOSSIBLE / 2

    classifier = fit(features, labels, classes)
    log_prior = (labels.bincount() / len(labels)).log()
    fair = judged if unseen is None or not (judged & unseen[kept]).any() else judged & unseen[kept]
    scale, prior_weight = _calibrate(logits[fair], labels[fair], log_prior)
    shift = prior_weight * log_prior
    calibrated = Classifier(classifier.centre, scale * classifier.weights, scale * classifier.bias + shift)
    return Fitted(calibrated, logits.mul_(scale).add_(shift).softmax(1)[pairs], judged[pairs], kept[pairs] == rows)


def _folds(originals: Tensor, labels: Tensor) -> Tensor:
    """Deal each class's images out in turn. Copies that were given different labels stay together."""
    _, groups = originals.unique(return_inverse=True)
    group_labels = torch.zeros(int(groups.max()) + 1, dtype=torch.long).scatter_reduce(0, groups, labels, "amax")
    folds = int(labels.bincount().median().clamp(2, FOLDS))  # More would leave some classes short in each fold.
    return group_labels.argsort(stable=True).argsort()[groups] % folds


def _cross_validate(features: Tensor, labels: Tensor, classes: int, folds: Tensor) -> tuple[Fit, Tensor]:
    """The fit to use, and its held-out logits. Another replaces the usual one if McNemar's test finds it better."""

    def held_out(fit: Fit, count: int) -> Tensor:
        logits = torch.full((len(labels), classes), IMPOSSIBLE)
        for held in (folds == fold for fold in range(count)):
            if held.any() and len(labels[~held].unique()) > 1:
                logits[held] = fit(features[~held], labels[~held], classes)(features[held])
        return logits

    others: list[Fit] = [partial(_fit_closed_form, shrinkage=0.003)]
    if len(labels) >= LABELS_FOR_LOGISTIC:
        others.append(_fit_logistic)
    count = FOLDS if len(labels) < LABELS_FOR_ONE_FOLD else 1
    best: Fit = _fit_closed_form
    logits = held_out(best, count)
    usual, most = (logits.argmax(1) == labels).int(), 0
    for fit in others:
        theirs = held_out(fit, count)
        changes = (theirs.argmax(1) == labels).int() - usual
        if changes.sum() > max(2 * math.sqrt(changes.abs().sum()), most):
            best, logits, most = fit, theirs, int(changes.sum())
    return best, logits if count == FOLDS else held_out(best, FOLDS)


def _fit_closed_form(features: Tensor, labels: Tensor, classes: int, shrinkage: float = 1.0) -> Classifier:
    """The sum of ridge regression and of linear discriminant analysis with shrinkage, whose errors differ.

    Every class weighs the same, however few its labels.
    """
    centre = F.normalize(features).mean(0)
    x, counts = _centred(features, centre), labels.bincount(minlength=classes)
    present = counts > 0
    each = len(x) / int(present.sum())
    means = x.new_zeros(classes, x.shape[1]).index_add_(0, labels, x) / counts.clamp(min=1)[:, None]
    residuals = x - means[labels]
    within = (residuals.T @ residuals).double()
    means, identity = means.double(), torch.eye(x.shape[1], dtype=torch.float64)
    mean = means[present].mean(0)
    offsets = (means - mean) * present[:, None]

    # Where a few directions hold nearly all the variance, the usual shrinkage would drown the rest.
    total = within + each * offsets.T @ offsets
    directions = float(total.trace() ** 2 / total.square().sum().clamp(min=1e-12))
    shrinkage *= min(max(directions, 1) / 10, 1) ** 2

    ridge = torch.linalg.solve(total + shrinkage * RIDGE * identity, offsets.T)
    ridge_bias = -mean @ ridge

    floor = shrinkage * (1 + 150 / len(x)) * within.diagonal().mean().clamp(min=1e-4)
    discriminant = torch.linalg.solve(within + floor * identity, means.T)
    discriminant_bias = -(means * discriminant.T).sum(1) / 2

    weights, bias = torch.zeros_like(ridge), torch.zeros_like(ridge_bias)
    for part, part_bias in ((ridge, ridge_bias), (discriminant, discriminant_bias)):
        typical = (means[present][:1000] @ part + part_bias)[:, present]
        spread = typical.var(1, correction=0).mean().sqrt().clamp(min=1e-12)
        weights, bias = weights + part / spread, bias + part_bias / spread
    return Classifier(centre, weights, bias.where(present, IMPOSSIBLE))


def _fit_logistic(features: Tensor, labels: Tensor, classes: int) -> Classifier:
    centre = F.normalize(features).mean(0)
    penalty = LOGISTIC_PENALTY * features.shape[1] / len(labels)
    weights, bias = fit_logistic(_centred(features, centre), labels, classes, [penalty]).as_linear()
    return Classifier(centre, weights, bias.where(labels.bincount(minlength=classes) > 0, IMPOSSIBLE))


def _calibrate(logits: Tensor, labels: Tensor, log_prior: Tensor) -> tuple[float, float]:
    """The scale of the logits, and the weight of the classes' shares, under which the held-out labels are likeliest.

    As in Platt's scaling, n labels count as right with the probability (n + 1) / (n + 2), so that a few labels that
    are all predicted do not give certainty.
    """
    if not len(labels):
        return 1.0, 0.0
    step = math.ceil(len(labels) / ROWS_TO_CALIBRATE)
    logits, labels = logits[::step], labels[::step]
    possible = logits > IMPOSSIBLE / 2
    others = possible / (possible.sum(1, keepdim=True) - 1) / (len(labels) + 2)
    targets = others.scatter(1, labels[:, None], (len(labels) + 1) / (len(labels) + 2))

    @torch.enable_grad()
    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        point = torch.tensor(values, dtype=torch.float32, requires_grad=True)
        value = F.cross_entropy((point[0] * logits + point[1] * log_prior).where(possible, IMPOSSIBLE), targets)
        return value.item(), torch.autograd.grad(value, point)[0].double().numpy()

    found = minimize(loss, [1.0, 0.5], jac=True, method="L-BFGS-B", bounds=[(0.01, 100), (0, 1)], options=_LBFGS)
    return float(found.x[0]), float(found.x[1])


def _centred(features: Tensor, centre: Tensor) -> Tensor:
    return F.normalize(F.normalize(features) - centre)
