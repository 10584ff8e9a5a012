"""DINO (Caron et al., 2021)."""

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from ssltk.contracts.context import Context
from ssltk.contracts.step import Step
from ssltk.heads.siamese import MomentumHead
from ssltk.layers import MovingAverage, mlp
from ssltk.recipe.options import Share


class Prototypes(nn.Linear):
    """The cosine of a projection with each prototype."""

    def forward(self, projection: Tensor) -> Tensor:
        return F.normalize(projection) @ F.normalize(self.weight).T


class Dino(MomentumHead):
    """Every view predicts the centred, sharpened choice of prototypes that a moving average makes for x1 and x2.

    For multi-crop, add small views with `views.each.local`. The teacher's temperature rises from 0.04 over the share
    `temperature_warmup` of the training.
    """

    centre: Tensor

    def __init__(
        self,
        context: Context,
        *,
        hidden_dim: PositiveInt = 2048,
        projection_dim: PositiveInt = 256,
        prototypes: PositiveInt = 4096,
        batch_norm: bool = True,
        momentum: Share = 0.996,
        student_temperature: PositiveFloat = 0.1,
        teacher_temperature: PositiveFloat = 0.07,
        temperature_warmup: Share = 0.1,
        centre_momentum: Share = 0.9,
    ) -> None:
        widths = [context.feature_dim, hidden_dim, hidden_dim, projection_dim]
        super().__init__(context, mlp(widths, batch_norm=batch_norm, activation=nn.GELU), projection_dim, momentum)
        self.prototypes = Prototypes(projection_dim, prototypes, bias=False)
        self.target_prototypes = MovingAverage(self.prototypes, momentum)
        self.register_buffer("centre", torch.zeros(prototypes))
        self.views, self.centre_momentum = list(context.views), centre_momentum
        self.student_temperature, self.teacher_temperature = student_temperature, teacher_temperature
        self.temperature_warmup = temperature_warmup

    def forward(self, step: Step) -> Tensor:
        cold = (1 - step.progress / self.temperature_warmup).relu() if self.temperature_warmup else 0
        temperature = self.teacher_temperature - cold * max(self.teacher_temperature - 0.04, 0)
        teacher = {
            view: ((logits - self.centre) / temperature).softmax(1) for view, logits in self._teacher(step).items()
        }
        losses = []
        for view in self.views:
            student = (self.prototypes(step.projection(view)) / self.student_temperature).log_softmax(1)
            losses += [-(choice * student).sum(1).mean() for other, choice in teacher.items() if other != view]
        return torch.stack(losses).mean()

    def after_step(self, step: Step) -> None:
        mean = torch.cat([*self._teacher(step).values()]).mean(0, keepdim=True)
        self.centre.lerp_(step.gather(mean).mean(0), 1 - self.centre_momentum)
        self.target_prototypes.follow(self.prototypes, step.progress)
        super().after_step(step)

    def _teacher(self, step: Step) -> dict[str, Tensor]:
        return {view: self.target_prototypes(step.target(view)) for view in ("x1", "x2")}
