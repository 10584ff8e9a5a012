"""The contracts of augmentations and view generators, and the pipeline that chains augmentations."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ssltk import distributed
from ssltk.contracts.batch import Batch, Layout, View
from ssltk.contracts.context import Context

CACHED_PIXELS = 2**18
"""About as many pixels as stay in a core's cache from one augmentation to the next."""


class Augmentation(nn.Module):
    """A random change to a whole batch, with independent parameters for each image."""

    predictable: Layout = {}  # noqa: RUF012 - replaced by subclasses or instances, never changed in place
    """Which of the drawn parameters a term may predict."""
    resizes: ClassVar[bool] = False
    """Whether `apply` turns the canvas into an image of side `Context.size`."""

    def __init__(self, context: Context | None = None) -> None:
        super().__init__()

    def draw(self, batch: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        """Draw one row of each parameter for each image, on the CPU. The batch has its shape but blank pixels."""
        raise NotImplementedError

    def apply(self, pixels: Tensor, parameters: dict[str, Tensor]) -> Tensor:  # type: ignore[override]
        """Transform float pixels in [0, 1], each image alone, with no randomness and without changing the arguments."""
        raise NotImplementedError

    def forward(self, pixels: Tensor, batch: Batch, generator: torch.Generator) -> tuple[Tensor, dict[str, Tensor]]:
        parameters = self._draw_own(pixels.shape[1:], pixels.device, batch, generator)
        return self.apply(pixels, parameters), parameters

    def _apply_to_bytes(self, pixels: Tensor, parameters: dict[str, Tensor]) -> Tensor:
        """The first stage is handed the canvas as it is stored."""
        return self.apply(to_floats(pixels), parameters)

    def _draw_own(
        self, shape: Sequence[int], device: torch.device, batch: Batch, generator: torch.Generator
    ) -> dict[str, Tensor]:
        # Each process draws for the whole batch and keeps its rows, so the number of processes changes no view.
        aspect = torch.cat([batch.aspect] * distributed.processes())
        blank = torch.zeros((), dtype=torch.uint8).expand(len(aspect), *shape)
        drawn = self.draw(replace(Batch.of(blank), aspect=aspect), generator)
        rows = distributed.own_rows(len(batch))
        return {name: value[rows].to(device, non_blocking=True) for name, value in drawn.items()}


def to_floats(pixels: Tensor) -> Tensor:
    return pixels.to(torch.float32, memory_format=torch.contiguous_format).div_(255)


class Pipeline(nn.Module):
    """A recipe's table of augmentations, applied in the order written. It begins with a centre crop if none resizes."""

    def __init__(self, context: Context, augmentations: Mapping[str, Any], size: int) -> None:
        super().__init__()
        assert context.build_augmentation is not None
        context, build = replace(context, size=size), context.build_augmentation
        stages = {name: build(name, table, context) for name, table in augmentations.items() if table is not False}  # type: ignore[misc]
        if not any(stage.resizes for stage in stages.values()):
            stages = {"center_crop": build("center_crop", {}, context), **stages}  # type: ignore[misc]
        self.names, self.size = list(stages), size
        self.stages: Any = nn.ModuleList(stages.values())
        self.layout: Layout = {}
        for name, stage in stages.items():
            assert isinstance(stage, Augmentation)
            self.layout |= {f"{name}.{parameter}": kind for parameter, kind in stage.predictable.items()}

    def forward(self, batch: Batch, generator: torch.Generator) -> View:
        device, shape, draws = batch.pixels.device, tuple(batch.pixels.shape[1:]), []
        for stage in self.stages:
            draws.append(stage._draw_own(shape, device, batch, generator))
            shape = (3, self.size, self.size) if stage.resizes else shape
        at_once = max(CACHED_PIXELS // self.size**2, 1) * torch.get_num_threads() if batch.pixels.is_cpu else len(batch)
        parts = [self._apply_to(slice(row, row + at_once), batch, draws) for row in range(0, len(batch), at_once)]
        named = zip(self.names, draws, strict=True)
        parameters = {f"{name}.{parameter}": value for name, drawn in named for parameter, value in drawn.items()}
        return View(torch.cat(parts) if len(parts) > 1 else parts[0], parameters)

    def _apply_to(self, rows: slice, batch: Batch, draws: list[dict[str, Tensor]]) -> Tensor:
        pixels = batch.pixels[rows]
        for index, (stage, drawn) in enumerate(zip(self.stages, draws, strict=True)):
            apply = stage.apply if index else stage._apply_to_bytes
            pixels = apply(pixels, {name: value[rows] for name, value in drawn.items()})
        return pixels


class ViewGenerator(nn.Module):
    """Turns a batch into named views."""

    sizes: dict[str, int]
    """Each view's name and side. The first view's side is also the size of evaluation and export."""
    layouts: dict[str, Layout] = {}  # noqa: RUF012 - replaced by instances, never changed in place
    """For each view, the parameters that a term may predict."""
    groups: list[list[str]] = []  # noqa: RUF012
    """Views that share one encoder pass, and so its BatchNorm statistics. Any other view has a pass of its own."""

    def __init__(self, context: Context | None = None) -> None:
        super().__init__()

    def forward(self, batch: Batch, generator: torch.Generator) -> dict[str, View]:
        raise NotImplementedError
