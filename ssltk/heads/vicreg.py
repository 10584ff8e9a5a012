"""VICReg (Bardes et al., 2022)."""

import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from ssltk.contracts.context import Context
from ssltk.contracts.step import Step
from ssltk.contracts.terms import Head, Term
from ssltk.heads.barlow_twins import off_diagonal_squares
from ssltk.layers import mlp


class VicReg(Head):
    """Pull the views together, and over all processes keep each dimension's deviation at 1 and the dimensions apart."""

    replayable = True

    def __init__(
        self,
        context: Context,
        *,
        hidden_dim: PositiveInt = 2048,
        projection_dim: PositiveInt = 2048,
        invariance: NonNegativeFloat = 25.0,
        variance: NonNegativeFloat = 25.0,
        covariance: NonNegativeFloat = 1.0,
    ) -> None:
        super().__init__()
        self.projector = mlp([context.feature_dim, hidden_dim, hidden_dim, projection_dim])
        self.projection_dim = projection_dim
        self.invariance, self.variance, self.covariance = invariance, variance, covariance

    def forward(self, step: Step) -> Term:
        z1, z2 = step.projection("x1"), step.projection("x2")
        (v1, c1), (v2, c2) = _regularisers(step.gather(z1)), _regularisers(step.gather(z2))
        invariance, variance, covariance = F.mse_loss(z1, z2), (v1 + v2) / 2, c1 + c2
        loss = self.invariance * invariance + self.variance * variance + self.covariance * covariance
        return Term(loss, logs={"invariance": invariance, "variance": variance, "covariance": covariance})


def _regularisers(z: Tensor) -> tuple[Tensor, Tensor]:
    centred = z - z.mean(0)
    covariance = centred.T @ centred / (len(z) - 1)
    return (1 - (covariance.diagonal() + 1e-4).sqrt()).relu().mean(), off_diagonal_squares(covariance) / z.shape[1]
