"""RotNet's views (Gidaris et al., 2018)."""

from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor

from ssltk.contracts.batch import Batch, Discrete, View
from ssltk.contracts.context import Context
from ssltk.contracts.views import ViewGenerator
from ssltk.views.geometric import QuarterTurn
from ssltk.views.multi_view import TURNS
from ssltk.views.pipeline import Pipeline, StageDraws

MILD: dict[str, Any] = {"crop": {"scale": [0.7, 1.0]}, "flip": {}}


class Rotations(ViewGenerator):
    """One augmented copy, x1, and its three turns r90, r180 and r270. The four share one encoder pass."""

    replayable = True

    def __init__(self, context: Context, *, size: PositiveInt = 224, augmentations: dict[str, Any] = MILD) -> None:
        super().__init__()
        self.pipeline, self.turn = Pipeline(context, augmentations, size), QuarterTurn()
        self.sizes = dict.fromkeys(("x1", "r90", "r180", "r270"), size)
        self.layouts = dict.fromkeys(self.sizes, self.pipeline.layout | {TURNS: Discrete(4)})
        # With a pass each, BatchNorm's statistics would give the turn away.
        self.groups = [list(self.sizes)]

    def draw(self, batch: Batch, generator: torch.Generator) -> StageDraws:
        return self.pipeline.draw(batch, generator)

    def render(self, pixels: Tensor, draws: StageDraws) -> dict[str, View]:
        upright = self.pipeline.render(pixels, draws)
        views = {}
        for turns, name in enumerate(self.sizes):
            answer = torch.full((len(pixels),), turns, device=pixels.device)
            placement = self.turn.placement({"turns": answer})
            views[name] = upright.moved(upright.pixels.rot90(turns, (-2, -1)), {TURNS: answer}, placement)
        return views
