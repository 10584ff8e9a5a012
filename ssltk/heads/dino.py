"""DINO (Caron et al., 2021)."""

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from ssltk.contracts.context import Context
from ssltk.contracts.step import Step
from ssltk.contracts.terms import Term
from ssltk.heads.prototypes import Prototypes, swapped_prediction
from ssltk.heads.siamese import MomentumHead
from ssltk.layers import MovingAverage, mlp
from ssltk.recipe.options import Share

GLOBAL_VIEWS = ("x1", "x2")


class Dino(MomentumHead):
    """Every view predicts the centred, sharpened choice of prototypes that a moving average makes for x1 and x2.

    For multi-crop, add small views with `views.each.local`. The teacher's temperature rises from 0.04 over the share
    `temperature_warmup` of the training, and the prototypes stand still until the share `prototypes_start`.
    """

    replayable = True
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
        final_momentum: Share = 1.0,
        student_temperature: PositiveFloat = 0.1,
        teacher_temperature: PositiveFloat = 0.07,
        temperature_warmup: Share = 0.1,
        centre_momentum: Share = 0.9,
        prototypes_start: Share = 0.0,
    ) -> None:
        widths = [context.feature_dim, hidden_dim, hidden_dim, projection_dim]
        projector = mlp(widths, batch_norm=batch_norm, activation=nn.GELU)
        super().__init__(context, projector, projection_dim, momentum, final_momentum)
        self.prototypes = Prototypes(projection_dim, prototypes, prototypes_start)
        self.target_prototypes = MovingAverage(self.prototypes, momentum, final_momentum)
        self.register_buffer("centre", torch.zeros(prototypes))
        self.views, self.centre_momentum = list(context.views), centre_momentum
        self.student_temperature, self.teacher_temperature = student_temperature, teacher_temperature
        self.temperature_warmup = temperature_warmup

    def forward(self, step: Step) -> Tensor | Term:
        student = torch.stack([step.projection(view) for view in self.views])
        teacher = torch.stack([step.target(view) for view in GLOBAL_VIEWS])
        return self._image_loss(step, self.prototypes(student, step.progress), self.target_prototypes(teacher))

    def after_step(self, step: Step) -> None:
        self.centre.lerp_(step.gather(step.cache["dino:mean"][None]).mean(0), 1 - self.centre_momentum)
        self.target_prototypes.follow(self.prototypes, step.progress)
        super().after_step(step)

    def _image_loss(self, step: Step, student: Tensor, teacher: Tensor) -> Tensor:
        """From the cosines with the prototypes, [views, batch, prototypes]: the teacher's are of x1 and x2 only."""
        step.cache["dino:mean"] = teacher.mean((0, 1))
        choices = dict(zip(GLOBAL_VIEWS, self._sharpen(step, teacher - self.centre), strict=True))
        return swapped_prediction(dict(zip(self.views, student, strict=True)), choices, self.student_temperature)

    def _sharpen(self, step: Step, scores: Tensor) -> Tensor:
        cold = (1 - step.progress / self.temperature_warmup).relu() if self.temperature_warmup else 0
        temperature = self.teacher_temperature - cold * max(self.teacher_temperature - 0.04, 0)
        return (scores / temperature).softmax(-1)
