"""Ridge regression, with the penalty that does best on held-out folds."""

import torch
from torch import Tensor, nn

PENALTIES = torch.logspace(-5, 2, 15, dtype=torch.float64)
"""In units of the mean eigenvalue of the features' scatter."""


def fit_ridge(features: Tensor, targets: Tensor, folds: Tensor) -> tuple[nn.Linear, Tensor]:
    """From features [images, dim] to targets [images, outputs]. Also each image's outputs by a fit without its fold."""
    splits = [(held, _Path(features[~held], targets[~held])) for held in (folds == x for x in folds.unique())]

    def held_out(penalty: Tensor) -> Tensor:
        outputs = torch.empty_like(targets)
        for held, path in splits:
            outputs[held] = path.at(penalty)(features[held])
        return outputs

    best = min(PENALTIES, key=lambda penalty: float((held_out(penalty) - targets).double().square().sum()))
    return _Path(features, targets).at(best), held_out(best)


class _Path:
    """One eigendecomposition serves every penalty."""

    def __init__(self, features: Tensor, targets: Tensor) -> None:
        self.centre, self.mean = features.double().mean(0), targets.double().mean(0)
        centred = features.double() - self.centre
        self.variances, self.axes = torch.linalg.eigh(centred.T @ centred)
        self.products = self.axes.T @ (centred.T @ (targets.double() - self.mean))

    def at(self, penalty: Tensor) -> nn.Linear:
        floor = penalty * self.variances.mean().clamp(min=1e-20)
        weights = self.axes @ (self.products / (self.variances + floor)[:, None])
        layer = nn.Linear(len(weights), weights.shape[1], device="meta")
        layer.weight = nn.Parameter(weights.T.float(), requires_grad=False)
        layer.bias = nn.Parameter((self.mean - self.centre @ weights).float(), requires_grad=False)
        return layer
