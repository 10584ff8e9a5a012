"""What the heads that compare views have in common."""

from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from ssltk.contracts.context import Context, no_such_view
from ssltk.contracts.step import Step
from ssltk.contracts.terms import Head
from ssltk.errors import UserError
from ssltk.layers import MovingAverage, cosine_distance
from ssltk.views.multi_view import TURNS

Pairs = Annotated[tuple[tuple[str, str], ...], Field(min_length=1)]
ViewNames = Annotated[tuple[str, ...], Field(min_length=1)]
BOTH_WAYS = (("x1", "x2"), ("x2", "x1"))


def chosen_views(context: Context, names: Sequence[str] | None = None) -> list[str]:
    """The named views. By default all of them, but for the turned copy of x1 that `views.rotated` adds."""
    if names is None:
        rotated = TURNS in context.layouts.get("x3", {}) and TURNS not in context.layouts.get("x1", {})
        return [view for view in context.views if not (rotated and view == "x3")]
    for view in names:
        if view not in context.views:
            raise no_such_view(view, context.views)
    return list(dict.fromkeys(names))


def compared_views(context: Context, names: Sequence[str] | None = None) -> list[str]:
    """As `chosen_views`, for a loss that needs two."""
    views = chosen_views(context, names)
    if len(views) < 2:
        raise UserError(f"compares views of an image, and has only {views[0]}. Set views.count to 2 or more.")
    return views


def large_views(context: Context, views: Sequence[str]) -> list[str]:
    """Those of the largest size: under multi-crop, the global views."""
    largest = max(context.views[view] for view in views)
    return [view for view in views if context.views[view] == largest]


def hinged_sum(distances: Sequence[Tensor], margin: float) -> Tensor:
    """The sum over a list of [batch] distances of the mean of max(D - margin, 0)."""
    stacked = torch.stack(list(distances))
    return ((stacked - margin).relu() if margin else stacked).mean(1).sum()


def similarity_loss(step: Step, pairs: Sequence[tuple[str, str]], margin: float) -> Tensor:
    """D(p, t), summed over (online, target) pairs."""
    return hinged_sum([cosine_distance(step.prediction(online), step.target(to)) for online, to in pairs], margin)


def push(queue: Tensor, rows: Tensor) -> None:
    """Put rows at the front of a queue, in place, and drop as many from its end."""
    queue.copy_(torch.cat([rows, queue])[: len(queue)])


class MomentumHead(Head):
    """A head whose target is the output of moving averages of the encoder and the projector."""

    def __init__(
        self, context: Context, projector: nn.Module, projection_dim: int, momentum: float, final_momentum: float
    ) -> None:
        super().__init__()
        self.projector, self.projection_dim = projector, projection_dim
        self.target_encoder = MovingAverage(context.encoder, momentum, final_momentum)
        self.target_projector = MovingAverage(projector, momentum, final_momentum)

    def target(self, step: Step, view: str) -> Tensor:
        return self.target_projector(step.target(view, "features"))

    def target_layers(self, step: Step, view: str) -> dict[str, Tensor]:
        return self.target_encoder(step.views[view].pixels)

    def after_step(self, step: Step) -> None:
        self.target_encoder.follow(step.encoder, step.progress)
        self.target_projector.follow(self.projector, step.progress)
