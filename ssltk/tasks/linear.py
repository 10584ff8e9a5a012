"""Linear classifiers on centred unit features, fitted on the labelled images alone."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssltk.tasks.logistic import fit_logistic

RIDGE, LOGISTIC_PENALTY = 0.5, 0.01
VALUES_AT_ONCE, ROWS_AT_ONCE = 2**22, 4096
IMPOSSIBLE = -1e4
"""The logit of a class that a fold does not have."""


class Linear(nn.Module):
    """Features [images, dim] to logits [images, classes]. The features are scaled, centred and scaled again."""

    centre: Tensor
    weights: Tensor
    bias: Tensor

    def __init__(self, centre: Tensor, weights: Tensor, bias: Tensor) -> None:
        super().__init__()
        for name, value in (("centre", centre), ("weights", weights), ("bias", bias)):
            self.register_buffer(name, value.float())

    def forward(self, features: Tensor) -> Tensor:
        return centred(features, self.centre) @ self.weights + self.bias

    @property
    def known(self) -> Tensor:
        """[classes], bool: whether it was given any image of the class."""
        return self.bias > IMPOSSIBLE / 2

    def scaled(self, scale: float, shift: Tensor | float = 0.0) -> "Linear":
        return Linear(self.centre, scale * self.weights, (scale * self.bias + shift).where(self.known, IMPOSSIBLE))


def centred(features: Tensor, centre: Tensor) -> Tensor:
    return F.normalize(F.normalize(features) - centre)


def in_parts(rows: Tensor, classes: int) -> tuple[Tensor, ...]:
    """Few enough at a time that their logits take little memory."""
    return rows.split(min(max(VALUES_AT_ONCE // classes, 1), ROWS_AT_ONCE))


def fit_closed_form(
    features: Tensor, labels: Tensor, classes: int, shrinkage: float = 1.0, centre: Tensor | None = None
) -> Linear:
    """The sum of ridge regression and of linear discriminant analysis with shrinkage, whose errors differ.

    Every class weighs the same, however few its labels.
    """
    centre = F.normalize(features).mean(0) if centre is None else centre
    x, counts = centred(features, centre), labels.bincount(minlength=classes)
    present = counts > 0
    each = len(x) / int(present.sum())
    means = x.new_zeros(classes, x.shape[1]).index_add_(0, labels, x) / counts.clamp(min=1)[:, None]
    residuals = x - means[labels]
    within = (residuals.T @ residuals).double()
    means, identity = means.double(), torch.eye(x.shape[1], dtype=torch.float64)
    mean = means[present].mean(0)
    offsets = (means - mean) * present[:, None]

    total = within + each * offsets.T @ offsets
    shrinkage *= tempered(total)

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
    return Linear(centre, weights, bias.where(present, IMPOSSIBLE))


def tempered(scatter: Tensor) -> float:
    """A factor for a shrinkage. Where a few directions hold nearly all the variance, the usual would drown the rest."""
    directions = float(scatter.trace() ** 2 / scatter.square().sum().clamp(min=1e-12))
    return min(max(directions, 1) / 10, 1) ** 2


def fit_softmax(features: Tensor, labels: Tensor, classes: int) -> Linear:
    centre = F.normalize(features).mean(0)
    penalty = LOGISTIC_PENALTY * features.shape[1] / len(labels)
    weights, bias = fit_logistic(centred(features, centre), labels, classes, [penalty]).as_linear()
    return Linear(centre, weights, bias.where(labels.bincount(minlength=classes) > 0, IMPOSSIBLE))
