"""What the heads that compare two views have in common."""

from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from ssltk.contracts.context import Context
from ssltk.contracts.step import Step
from ssltk.contracts.terms import Head
from ssltk.layers import MovingAverage, cosine_distance

Pairs = Annotated[tuple[tuple[str, str], ...], Field(min_length=1)]
BOTH_WAYS = (("x1", "x2"), ("x2", "x1"))


def similarity_loss(step: Step, pairs: Sequence[tuple[str, str]], margin: float) -> Tensor:
    """The sum over (online, target) pairs of the mean of max(D(p, t) - margin, 0)."""
    distances = torch.stack([cosine_distance(step.prediction(online), step.target(target)) for online, target in pairs])
    return ((distances - margin).relu() if margin else distances).mean(1).sum()


class MomentumHead(Head):
    """A head whose target is the output of moving averages of the encoder and the projector."""

    def __init__(self, context: Context, projector: nn.Module, projection_dim: int, momentum: float) -> None:
        super().__init__()
        self.projector, self.projection_dim = projector, projection_dim
        self.target_encoder = MovingAverage(context.encoder, momentum)
        self.target_projector = MovingAverage(projector, momentum)

    def target(self, step: Step, view: str) -> Tensor:
        return self.target_projector(self.target_encoder(step.views[view].pixels)["features"])

    def after_step(self, step: Step) -> None:
        self.target_encoder.follow(step.encoder, step.progress)
        self.target_projector.follow(self.projector, step.progress)
