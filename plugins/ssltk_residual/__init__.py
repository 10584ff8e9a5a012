"""Prelax's residual relaxed similarities (Wang et al., NeurIPS 2021)."""

from pydantic import NonNegativeFloat
from torch import Tensor

import ssltk


def relaxed_distance(step: ssltk.Step, online: str, target: str, residual: Tensor, alpha: float) -> Tensor:
    """The mean of D(p - alpha G(r), t). G(r) is a pass of its own through the predictor."""
    prediction = step.prediction(online)
    relaxed = prediction - alpha * step.predictor(residual) if alpha else prediction
    return ssltk.cosine_distance(relaxed, step.target(target)).mean()


class R2S(ssltk.Constraint):
    """D(p1 - alpha G(r12), t2), where r12 = z1 - z2: let the residual account for what augmentation changed.

    `reverse` uses r21 instead.
    """

    def __init__(self, context: ssltk.Context, *, alpha: NonNegativeFloat = 1.0, reverse: bool = False) -> None:
        super().__init__()
        self.alpha, self.reverse = alpha, reverse

    def forward(self, step: ssltk.Step) -> Tensor:
        residual = step.projection("x1") - step.projection("x2")
        return relaxed_distance(step, "x1", "x2", -residual if self.reverse else residual, self.alpha)


class R3S(ssltk.Constraint):
    """D(p3 - alpha G(r31), t2), where r31 = z3 - z1 and x3 is x1 turned. It needs views.rotated = true."""

    def __init__(self, context: ssltk.Context, *, alpha: NonNegativeFloat = 1.0) -> None:
        super().__init__()
        self.alpha = alpha

    def forward(self, step: ssltk.Step) -> Tensor:
        return relaxed_distance(step, "x3", "x2", step.projection("x3") - step.projection("x1"), self.alpha)


@ssltk.hookimpl
def ssltk_constraints() -> dict[str, type[ssltk.Constraint]]:
    return {"r2s": R2S, "r3s": R3S}
