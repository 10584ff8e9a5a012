"""Prelax's predictive losses (Wang et al., NeurIPS 2021): a residual has to say what the augmentation did."""

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

import ssltk

TURNS = "quarter_turn.turns"


class AugmentationPL(ssltk.Constraint):
    """From r12 = z1 - z2, predict the parameters that x1's augmentations declare.

    A discrete one costs its cross-entropy, and a continuous one its squared error.
    With `difference`, it predicts how x1's differ from x2's.
    """

    default_weight = 0.1
    replayable = True

    def __init__(self, context: ssltk.Context, *, hidden_dim: PositiveInt = 512, difference: bool = False) -> None:
        super().__init__()
        other = context.layout("x2")
        self.layout = {name: kind for name, kind in context.layout("x1").items() if not difference or name in other}
        if not self.layout:
            raise ssltk.UserError("has nothing to predict. Add an augmentation such as crop, or remove the term.")
        self.sizes, self.difference = [kind.size for kind in self.layout.values()], difference
        self.network = ssltk.mlp([context.projection_dim, hidden_dim, sum(self.sizes)])

    def forward(self, step: ssltk.Step) -> ssltk.Term:
        outputs = step.run(self.network, step.projection("x1") - step.projection("x2")).split(self.sizes, dim=1)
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
    """From r31 = z3 - z1, predict the turn that made x3 from x1. It needs views.rotated = true."""

    default_weight = 0.1
    replayable = True

    def __init__(self, context: ssltk.Context, *, hidden_dim: PositiveInt = 512) -> None:
        super().__init__()
        if TURNS not in context.layout("x3"):
            raise ssltk.UserError("needs x3 to be a turned x1. Set views.rotated = true, or remove the term.")
        self.network = ssltk.mlp([context.projection_dim, hidden_dim, 4])

    def forward(self, step: ssltk.Step) -> ssltk.Term:
        residual, turns = _rotation_residual(step)
        logits = step.run(self.network, residual)
        return ssltk.Term(F.cross_entropy(logits, turns), logs={"accuracy": (logits.argmax(1) == turns).float().mean()})

    def scatter(self, step: ssltk.Step) -> ssltk.Scatter:
        return ssltk.Scatter("Residuals z3 - z1, by rotation", *_rotation_residual(step), ("0°", "90°", "180°", "270°"))


def _rotation_residual(step: ssltk.Step) -> tuple[Tensor, Tensor]:
    return step.projection("x3") - step.projection("x1"), step.views["x3"].parameters[TURNS]


@ssltk.hookimpl
def ssltk_constraints() -> dict[str, type[ssltk.Constraint]]:
    return {"augmentation_pl": AugmentationPL, "rotation_pl": RotationPL}
