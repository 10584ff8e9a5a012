"""SimSiam (Chen and He, 2021)."""

from typing import Any

from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from ssltk.contracts.context import Context
from ssltk.contracts.step import Step
from ssltk.contracts.terms import Head
from ssltk.heads.siamese import BOTH_WAYS, Pairs, similarity_loss
from ssltk.layers import mlp


class SimSiam(Head):
    """Predict one view's projection, with its gradient stopped, from another view.

    `pairs` and `margin` are as in byol. The default two pairs give 4 + 4 x the published loss, so the published
    learning rate goes with weight = 0.25. `constant_predictor_lr` exempts the predictor from the rate's decay.
    """

    def __init__(
        self,
        context: Context,
        *,
        projection_dim: PositiveInt = 2048,
        projector_layers: PositiveInt = 2,
        predictor_dim: PositiveInt = 512,
        constant_predictor_lr: bool = False,
        pairs: Pairs = BOTH_WAYS,
        margin: NonNegativeFloat = 0.0,
    ) -> None:
        super().__init__()
        self.projection_dim = projection_dim
        self.projector = mlp([context.feature_dim, *[projection_dim] * projector_layers], last="standardized")
        self.predictor = mlp([projection_dim, predictor_dim, projection_dim])
        self.pairs, self.margin, self.constant_predictor_lr = pairs, margin, constant_predictor_lr

    def forward(self, step: Step) -> Tensor:
        return similarity_loss(step, self.pairs, self.margin)

    def target(self, step: Step, view: str) -> Tensor:
        return step.projection(view)

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": self.predictor.parameters(), "constant_lr": self.constant_predictor_lr}]
