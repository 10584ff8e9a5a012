"""A chain of augmentations."""

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from ssltk.contracts.batch import Batch, Layout, View
from ssltk.contracts.context import Context
from ssltk.contracts.views import on_device
from ssltk.hardware.devices import may_read

CACHED_VALUES = 3 * 2**18
"""About as many values as stay in a core's cache from one augmentation to the next."""
StageDraws = list[dict[str, Tensor]]


class Pipeline(nn.Module):
    """A recipe's table of augmentations, applied in the order written. It begins with a centre crop if none resizes."""

    def __init__(self, context: Context, augmentations: Mapping[str, Any], size: int) -> None:
        super().__init__()
        assert context.build_augmentation is not None
        build = context.build_augmentation
        context = replace(context, size=size)
        stages: dict[str, Any] = {name: build(name, x, context) for name, x in augmentations.items() if x is not False}
        self.left_out = [name for name, stage in stages.items() if stage.needs_rgb and context.channels != 3]
        stages = {name: stage for name, stage in stages.items() if name not in self.left_out}
        if not any(stage.resizes for stage in stages.values()):
            stages = {"center_crop": build("center_crop", {}, context), **stages}
        self.names, self.size = list(stages), size
        self.stages: Any = nn.ModuleList(stages.values())
        self.layout: Layout = {
            f"{name}.{parameter}": kind
            for name, stage in stages.items()
            for parameter, kind in stage.predictable.items()
        }

    def draw(self, batch: Batch, generator: torch.Generator) -> StageDraws:
        shape, draws = tuple(batch.pixels.shape[1:]), []
        for stage in self.stages:
            draws.append(stage.draw_own_rows(shape, batch, generator))
            if stage.resizes:
                shape = (shape[0], self.size, self.size)
        return draws

    def render(self, pixels: Tensor, draws: StageDraws) -> View:
        at_once = len(pixels)
        if may_read(pixels):
            at_once = max(CACHED_VALUES // (pixels.shape[1] * self.size**2), 1) * torch.get_num_threads()
        parts = [self._render_rows(slice(row, row + at_once), pixels, draws) for row in range(0, len(pixels), at_once)]
        named = zip(self.names, draws, strict=True)
        parameters = {f"{name}.{parameter}": value for name, drawn in named for parameter, value in drawn.items()}
        return View(torch.cat(parts) if len(parts) > 1 else parts[0], parameters, placement=self._placement(draws))

    def forward(self, batch: Batch, generator: torch.Generator) -> View:
        return self.render(batch.pixels, on_device(self.draw(batch, generator), batch.pixels.device))

    def _placement(self, draws: StageDraws) -> Tensor | None:
        moves = [stage.placement(drawn) for stage, drawn in zip(self.stages, draws, strict=True) if stage.moves_pixels]
        return None if any(move is None for move in moves) else reduce(torch.matmul, moves)

    def _render_rows(self, rows: slice, canvases: Tensor, draws: StageDraws) -> Tensor:
        pixels = canvases[rows]
        for index, (stage, drawn) in enumerate(zip(self.stages, draws, strict=True)):
            apply = stage.apply if index else stage.apply_to_canvas
            pixels = apply(pixels, {name: value[rows] for name, value in drawn.items()})
        return pixels
