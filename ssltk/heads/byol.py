"""BYOL (Grill et al., 2020)."""

from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from ssltk.contracts.context import Context
from ssltk.contracts.step import Step
from ssltk.heads.siamese import BOTH_WAYS, MomentumHead, Pairs, similarity_loss
from ssltk.layers import mlp
from ssltk.recipe.options import Share


class Byol(MomentumHead):
    """Predict one view's target, from a moving average of the network, from another view.

    `pairs` lists (online, target) views, whose losses are summed. Distances under `margin` cost nothing. The average's
    momentum goes from `momentum` to `final_momentum` along a cosine.
    """

    replayable = True

    def __init__(
        self,
        context: Context,
        *,
        hidden_dim: PositiveInt = 4096,
        projection_dim: PositiveInt = 256,
        momentum: Share = 0.99,
        final_momentum: Share = 1.0,
        pairs: Pairs = BOTH_WAYS,
        margin: NonNegativeFloat = 0.0,
    ) -> None:
        projector = mlp([context.feature_dim, hidden_dim, projection_dim])
        super().__init__(context, projector, projection_dim, momentum, final_momentum)
        self.predictor = mlp([projection_dim, hidden_dim, projection_dim])
        self.pairs, self.margin = pairs, margin

    def forward(self, step: Step) -> Tensor:
        return similarity_loss(step, self.pairs, self.margin)
