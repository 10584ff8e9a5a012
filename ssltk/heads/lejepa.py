"""LeJEPA (Balestriero and LeCun, 2025)."""

import torch
from einops import rearrange
from pydantic import PositiveInt

from ssltk.constraints.sigreg import sigreg
from ssltk.contracts.context import Context
from ssltk.contracts.step import Step
from ssltk.contracts.terms import Head, Term
from ssltk.heads.siamese import compared_views, large_views
from ssltk.layers import mlp
from ssltk.recipe.options import Share


class LeJepa(Head):
    """Pull every view's projection to the large views' mean, while SIGReg keeps the projections a standard Gaussian.

    The loss is `balance` x SIGReg + (1 - `balance`) x the mean squared distance. `directions` is as in sigreg.
    """

    replayable = True

    def __init__(
        self,
        context: Context,
        *,
        hidden_dim: PositiveInt = 2048,
        projection_dim: PositiveInt = 64,
        balance: Share = 0.05,
        directions: PositiveInt = 1024,
    ) -> None:
        super().__init__()
        self.projector = mlp([context.feature_dim, hidden_dim, hidden_dim, projection_dim])
        self.projection_dim, self.balance, self.directions = projection_dim, balance, directions
        self.views = compared_views(context)
        self.large = [self.views.index(view) for view in large_views(context, self.views)]

    def forward(self, step: Step) -> Term:
        features = torch.cat([step.features(view) for view in self.views])
        z = rearrange(step.run(self.projector, features), "(v b) d -> v b d", v=len(self.views))
        centre = torch.stack([z[index] for index in self.large]).mean(0)
        invariance, gaussianity = (z - centre).square().mean(), sigreg(step, z, self.directions)
        loss = self.balance * gaussianity + (1 - self.balance) * invariance
        return Term(loss, logs={"invariance": invariance, "sigreg": gaussianity})
