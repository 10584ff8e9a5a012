"""The contracts of augmentations and view generators, and the pipeline that chains augmentations."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ssltk import distributed
from ssltk.contracts.batch import Batch, Layout, View
from ssltk.contracts.context import Context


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
        """Transform float pixels in [0, 1], with no randomness and without changing the arguments."""
        raise NotImplementedError

    def forward(self, pixels: Tensor, batch: Batch, generator: torch.Generator) -> tuple[Tensor, dict[str, Tensor]]:
        # Each process draws for the whole batch and keeps its rows, so the number of processes changes no view.
        aspect = batch.aspect.repeat(distributed.processes())
        blank = torch.zeros((), dtype=torch.uint8).expand(len(aspect), *pixels.shape[1:])
        drawn = self.draw(replace(Batch.of(blank), aspect=aspect), generator)
        rows = distributed.own_rows(len(batch))
        parameters = {name: value[rows].to(pixels.device, non_blocking=True) for name, value in drawn.items()}
        return self.apply(pixels, parameters), parameters


class Pipeline(nn.Module):
    """A recipe's table of augmentations, applied in the order written. It begins with a centre crop if none resizes."""

    def __init__(self, context: Context, augmentations: Mapping[str, Any], size: int) -> None:
        super().__init__()
        assert context.build_augmentation is not None
        context, build = replace(context, size=size), context.build_augmentation
        stages = {name: build(name, table, context) for name, table in augmentations.items() if table is not False}  # type: ignore[misc]
        if not any(stage.resizes for stage in stages.values()):
            stages = {"center_crop": build("center_crop", {}, context), **stages}  # type: ignore[misc]
        self.names, self.stages = list(stages), nn.ModuleList(stages.values())
        self.layout: Layout = {}
        for name, stage in stages.items():
            assert isinstance(stage, Augmentation)
            self.layout |= {f"{name}.{parameter}": kind for parameter, kind in stage.predictable.items()}

    def forward(self, batch: Batch, generator: torch.Generator) -> View:
        pixels = batch.pixels.to(torch.float32, memory_format=torch.contiguous_format).div_(255)
        parameters: dict[str, Tensor] = {}
        for name, stage in zip(self.names, self.stages, strict=True):
            pixels, drawn = stage(pixels, batch, generator)
            parameters |= {f"{name}.{parameter}": value for parameter, value in drawn.items()}
        return View(pixels, parameters)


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
