"""Barlow Twins (Zbontar et al., 2021)."""

import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from ssltk.contracts.context import Context
from ssltk.contracts.step import Step
from ssltk.contracts.terms import Head
from ssltk.layers import mlp


class BarlowTwins(Head):
    """Bring the two views' cross-correlation, over all processes, to the identity. `redundancy` is lambda."""

    replayable = True

    def __init__(
        self,
        context: Context,
        *,
        hidden_dim: PositiveInt = 2048,
        projection_dim: PositiveInt = 2048,
        redundancy: NonNegativeFloat = 0.0051,
    ) -> None:
        super().__init__()
        self.projector = mlp([context.feature_dim, hidden_dim, hidden_dim, projection_dim])
        self.projection_dim, self.redundancy = projection_dim, redundancy

    def forward(self, step: Step) -> Tensor:
        z1, z2 = (F.batch_norm(step.gather(step.projection(view)), None, None, training=True) for view in ("x1", "x2"))
        correlation = z1.T @ z2 / len(z1)
        return (correlation.diagonal() - 1).square().sum() + self.redundancy * off_diagonal_squares(correlation)


def off_diagonal_squares(matrix: Tensor) -> Tensor:
    return (matrix - matrix.diagonal().diag()).square().sum()
