"""SimSiam (Chen and He, 2021), and FastSiam's mean target (Pototzky et al., 2022)."""

from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from ssltk.contracts.context import Context
from ssltk.contracts.step import Step
from ssltk.contracts.terms import Head
from ssltk.heads.siamese import Pairs, compared_views, hinged_sum, large_views, similarity_loss
from ssltk.layers import cosine_distance, mlp


class SimSiam(Head):
    """Each view predicts the mean projection of the other large views, with its gradient stopped.

    Two views make SimSiam, and `views.count = 4` FastSiam. A rotated x3 is left out. The loss is 4 + 4 x the published
    one, so the published learning rate goes with weight = 0.25. `pairs` lists (online, target) views to sum over
    instead, and `margin` is as in byol. `constant_predictor_lr` exempts the predictor from the rate's decay.
    """

    replayable = True

    def __init__(
        self,
        context: Context,
        *,
        projection_dim: PositiveInt = 2048,
        projector_layers: PositiveInt = 2,
        predictor_dim: PositiveInt = 512,
        constant_predictor_lr: bool = False,
        pairs: Pairs | None = None,
        margin: NonNegativeFloat = 0.0,
    ) -> None:
        super().__init__()
        self.projection_dim = projection_dim
        self.projector = mlp([context.feature_dim, *[projection_dim] * projector_layers], last="standardized")
        self.predictor = mlp([projection_dim, predictor_dim, projection_dim])
        self.pairs, self.margin, self.constant_predictor_lr = pairs, margin, constant_predictor_lr
        self.targets_of = {} if pairs else _other_large_views(context)

    def forward(self, step: Step) -> Tensor:
        if self.pairs:
            return similarity_loss(step, self.pairs, self.margin)
        predictions = {view: step.prediction(view) for view in self.targets_of}
        distances = [
            cosine_distance(predictions[view], torch.stack([step.target(other) for other in others]).mean(0))
            for view, others in self.targets_of.items()
        ]
        return hinged_sum(distances, self.margin) * 2 / len(distances)

    def target(self, step: Step, view: str) -> Tensor:
        return step.projection(view)

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": self.predictor.parameters(), "constant_lr": self.constant_predictor_lr}]


def _other_large_views(context: Context) -> dict[str, list[str]]:
    """For each view, those whose mean it predicts. A lone large view predicts all the small ones."""
    views = compared_views(context)
    return {view: large_views(context, [other for other in views if other != view]) for view in views}
