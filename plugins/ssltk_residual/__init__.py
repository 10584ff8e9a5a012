"""Prelax's residual relaxed similarities (Wang et al., NeurIPS 2021)."""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor

import ssltk


class R2S(ssltk.Constraint):
    """D(p1 - alpha G(r12), t2), where r12 = z1 - z2: let the residual account for what augmentation changed.

    r12 holds the target's own view, which the predictor would learn to read out. So p1 and G(r12) are unit vectors, and
    G(r12) is a constant. `literal` gives the slides' formula, which has neither guard. `reverse` uses r21 instead.
    """

    default_weight = 0.1
    replayable = True

    def __init__(
        self, context: ssltk.Context, *, alpha: NonNegativeFloat = 0.3, literal: bool = False, reverse: bool = False
    ) -> None:
        super().__init__()
        self.alpha, self.literal, self.reverse = alpha, literal, reverse

    def forward(self, step: ssltk.Step) -> Tensor:
        residual = step.projection("x1") - step.projection("x2")
        if self.reverse:
            residual = -residual
        prediction = step.prediction("x1")
        if self.alpha and self.literal:
            prediction = prediction - self.alpha * step.predictor(residual)
        elif self.alpha:
            with torch.no_grad():
                shift = F.normalize(step.predictor(residual))
            prediction = F.normalize(prediction) - self.alpha * shift
        return ssltk.cosine_distance(prediction, step.target("x2")).mean()


class R3S(ssltk.Constraint):
    """D(p3 - alpha G(r31), t2), where r31 = z3 - z1 and x3 is x1 turned. It needs views.rotated = true.

    r31 holds nothing of x2, so this is the slides' formula as it stands.
    """

    default_weight = 0.1
    replayable = True

    def __init__(self, context: ssltk.Context, *, alpha: NonNegativeFloat = 1.0) -> None:
        super().__init__()
        self.alpha = alpha

    def forward(self, step: ssltk.Step) -> Tensor:
        residual = step.projection("x3") - step.projection("x1")
        prediction = step.prediction("x3")
        if self.alpha:
            prediction = prediction - self.alpha * step.predictor(residual)
        return ssltk.cosine_distance(prediction, step.target("x2")).mean()


@ssltk.hookimpl
def ssltk_constraints() -> dict[str, type[ssltk.Constraint]]:
    return {"r2s": R2S, "r3s": R3S}
