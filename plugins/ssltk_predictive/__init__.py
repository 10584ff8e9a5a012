"""Prelax's predictive losses (Wang et al., NeurIPS 2021): a residual has to say what the augmentation did."""

from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

import ssltk

TURNS = "quarter_turn.turns"
Space = Literal["features", "projection"]
"""Where a residual is taken. The slides take it between projections, which the head is at once pulling together."""


class AugmentationPL(ssltk.Constraint):
    """From the residual of x1 less x2, predict how the parameters that their augmentations declare differ.

    A discrete one costs its cross-entropy, and a continuous one its squared error. The slides' form is
    `space` = "projection", for r12 = z1 - z2, with `difference` = false, which predicts x1's own parameters.
    """

    default_weight = 0.03
    replayable = True

    def __init__(
        self,
        context: ssltk.Context,
        *,
        hidden_dim: PositiveInt = 512,
        space: Space = "features",
        difference: bool = True,
    ) -> None:
        super().__init__()
        other = context.layout("x2")
        self.layout = {name: kind for name, kind in context.layout("x1").items() if not difference or name in other}
        if not self.layout:
            raise ssltk.UserError("has nothing to predict. Add an augmentation such as crop, or remove the term.")
        self.sizes = [kind.size for kind in self.layout.values()]
        self.space, self.difference = space, difference
        self.network = ssltk.mlp([_width(context, space), hidden_dim, sum(self.sizes)])

    def forward(self, step: ssltk.Step) -> ssltk.Term:
        outputs = step.run(self.network, _residual(step, self.space, "x1", "x2")).split(self.sizes, dim=1)
        losses = {}
        for (name, kind), output in zip(self.layout.items(), outputs, strict=True):
            answer = step.views["x1"].parameters[name]
            if self.difference:
                answer = answer - step.views["x2"].parameters[name]
            if isinstance(kind, ssltk.Discrete):
                losses[name] = F.cross_entropy(output, answer.long() % kind.size)
            else:
                losses[name] = (output - answer.reshape(output.shape)).square().sum(1).mean()
        return ssltk.Term(torch.stack(list(losses.values())).sum(), logs=losses)


class RotationPL(ssltk.Constraint):
    """From the residual of x3 less x1, predict the turn that made x3 from x1. It needs views.rotated = true.

    The slides' form is `space` = "projection", for r31 = z3 - z1.
    """

    default_weight = 0.3
    replayable = True

    def __init__(self, context: ssltk.Context, *, hidden_dim: PositiveInt = 512, space: Space = "features") -> None:
        super().__init__()
        if TURNS not in context.layout("x3"):
            raise ssltk.UserError("needs x3 to be a turned x1. Set views.rotated = true, or remove the term.")
        self.space = space
        self.network = ssltk.mlp([_width(context, space), hidden_dim, 4])

    def forward(self, step: ssltk.Step) -> ssltk.Term:
        logits = step.run(self.network, _residual(step, self.space, "x3", "x1"))
        turns = step.views["x3"].parameters[TURNS]
        return ssltk.Term(F.cross_entropy(logits, turns), logs={"accuracy": (logits.argmax(1) == turns).float().mean()})

    def scatter(self, step: ssltk.Step) -> ssltk.Scatter:
        residual, turns = _residual(step, self.space, "x3", "x1"), step.views["x3"].parameters[TURNS]
        return ssltk.Scatter("Residuals of x3 less x1, by rotation", residual, turns, ("0°", "90°", "180°", "270°"))


def _residual(step: ssltk.Step, space: Space, view: str, other: str) -> Tensor:
    if space == "features":
        return step.features(view) - step.features(other)
    return step.projection(view) - step.projection(other)


def _width(context: ssltk.Context, space: Space) -> int:
    return context.feature_dim if space == "features" else context.projection_dim


@ssltk.hookimpl
def ssltk_constraints() -> dict[str, type[ssltk.Constraint]]:
    return {"augmentation_pl": AugmentationPL, "rotation_pl": RotationPL}
