"""A number for each image, with an interval."""

import math
from dataclasses import dataclass

import torch
from scipy.stats import t as student
from torch import Tensor, nn

from ssltk.tasks.ridge import fit_ridge

COVERAGE = 0.9


class Regressor(nn.Module):
    """Features [images, dim] to values [images], and to intervals [images, 2] that hold `COVERAGE` of the true ones."""

    def __init__(self, linear: nn.Linear, margin: float) -> None:
        super().__init__()
        self.linear, self.margin = linear, margin

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        values = self.linear(features)
        return values[:, 0], torch.cat([values - self.margin, values + self.margin], dim=1)


@dataclass
class FittedRegressor:
    regressor: Regressor
    errors: Tensor
    """[images]: each given value, less that from a fit without the image's fold."""


def fit_regressor(features: Tensor, values: Tensor, folds: Tensor) -> FittedRegressor:
    """The interval is conformal: a quantile of the held-out errors. Too few for that are taken to be normal."""
    linear, held_out = fit_ridge(features, values[:, None], folds)
    errors = values - held_out[:, 0]
    rank = math.ceil(COVERAGE * (len(errors) + 1))
    if rank <= len(errors):
        margin = float(errors.abs().kthvalue(rank).values)
    else:
        margin = float(student.ppf((1 + COVERAGE) / 2, len(errors) - 1) * errors.square().mean().sqrt().item())
    margin *= 1 + 2 / len(errors)  # The penalty was chosen by the same errors, which flatters a few.
    return FittedRegressor(Regressor(linear, margin), errors)
