"""Independently augmented copies of each image: the views of joint-embedding methods."""

from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from ssltk.contracts.batch import Batch, View
from ssltk.contracts.context import Context
from ssltk.contracts.views import Draws, ViewGenerator
from ssltk.errors import OptionError, under, unknown
from ssltk.recipe.merge import merge
from ssltk.recipe.options import validate
from ssltk.views.geometric import QuarterTurn
from ssltk.views.pipeline import Pipeline

TURNS = "quarter_turn.turns"
STANDARD: dict[str, Any] = {"crop": {}, "flip": {}, "color_jitter": {}, "grayscale": {}}


class _OwnSettings:
    def __init__(
        self,
        *,
        size: PositiveInt | None = None,
        count: PositiveInt | None = None,
        augmentations: dict[str, Any] | None = None,
    ) -> None:
        self.size, self.count, self.augmentations = size, count, augmentations or {}


class MultiView(ViewGenerator):
    """`count` views, x1, x2 and so on. `rotated` adds x3, a randomly turned x1.

    `each.x2` holds one view's own `size` and `augmentations`, which are merged over the shared ones. Any other name
    with a `count`, such as `each.local = {size = 96, count = 6}`, adds the views local1 to local6.
    """

    replayable = True

    def __init__(
        self,
        context: Context,
        *,
        size: PositiveInt = 224,
        count: PositiveInt = 2,
        rotated: bool = False,
        augmentations: dict[str, Any] = STANDARD,
        each: dict[str, dict[str, Any]] = {},  # noqa: B006 - never changed
    ) -> None:
        super().__init__()
        if rotated and count > 2:
            raise OptionError("views.rotated", "the rotated view is named x3, so count must be at most 2.")
        main = [f"x{number + 1}" for number in range(count)]
        self.sizes, self.layouts, self.groups, pipelines = {}, {}, [], []
        for label in dict.fromkeys([*main, *each]):
            key = f"views.each.{label}" if label in each else "views"
            own = _OwnSettings(**validate(each.get(label, {}), key, _OwnSettings)[0])
            if (label in main) == bool(own.count):
                problem = "only a new name takes a count." if own.count else unknown("view", label, main)
                raise OptionError(key, f"{problem} To add views, give a new name and a count.")
            for name, table in own.augmentations.items():
                if table is False and name not in augmentations:
                    raise OptionError(f"{key}.augmentations.{name}", unknown("augmentation", name, augmentations))
            with under(key):
                pipeline = Pipeline(
                    context, merge(augmentations, own.augmentations, ("augmentations",)), own.size or size
                )
            names = [f"{label}{number + 1}" for number in range(own.count)] if own.count else [label]
            self.groups.append(names)
            for name in names:
                self.sizes[name], self.layouts[name] = own.size or size, pipeline.layout
                pipelines.append(pipeline)
        self.pipelines: Any = nn.ModuleList(pipelines)
        self.turn = QuarterTurn() if rotated else None
        if rotated:
            self.sizes["x3"] = self.sizes["x1"]
            self.layouts["x3"] = self.layouts["x1"] | {TURNS: QuarterTurn.predictable["turns"]}

    def draw(self, batch: Batch, generator: torch.Generator) -> Draws:
        draws = {name: x.draw(batch, generator) for name, x in zip(self.sizes, self.pipelines, strict=False)}
        if self.turn is not None:
            draws["x3"] = self.turn.draw_own_rows(batch.pixels.shape[1:], batch, generator)
        return draws

    def render(self, pixels: Tensor, draws: Draws) -> dict[str, View]:
        views = {name: x.render(pixels, draws[name]) for name, x in zip(self.sizes, self.pipelines, strict=False)}
        if self.turn is not None:
            turned = self.turn.apply(views["x1"].pixels, draws["x3"])
            views["x3"] = views["x1"].moved(turned, {TURNS: draws["x3"]["turns"]}, self.turn.placement(draws["x3"]))
        return views
