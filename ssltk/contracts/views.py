"""The contracts of augmentations and view generators. Both draw on the host, and change pixels on the device."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ssltk.contracts.batch import Batch, Layout, View, to_floats
from ssltk.contracts.context import Context
from ssltk.hardware import distributed
from ssltk.hardware.devices import moved

Draws = Any
"""Tensors in any nesting of dicts, lists and tuples, with the same shapes at every step."""


class Augmentation(nn.Module):
    """A random change to a whole batch, with independent parameters for each image."""

    predictable: Layout = {}  # noqa: RUF012 - replaced by subclasses or instances, never changed in place
    """Which of the drawn parameters a term may predict."""
    resizes: ClassVar[bool] = False
    """Whether `apply` turns the canvas into an image of side `Context.size`."""
    moves_pixels: ClassVar[bool] = True
    """If so, a view knows where it lies in its image only by `placement`."""
    needs_rgb: bool = False
    """If so, it is left out, with a notice, for images that have another number of channels than three."""
    replayable: bool = False
    """Whether `apply` keeps no state in Python and reads no tensor's value, so that it may be recorded."""

    def __init__(self, context: Context | None = None) -> None:
        super().__init__()

    def draw(self, batch: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        """Draw one row of each parameter for each image, on the CPU. The batch has its shape but blank pixels."""
        raise NotImplementedError

    def apply(self, pixels: Tensor, parameters: dict[str, Tensor]) -> Tensor:  # type: ignore[override]
        """Transform float pixels in [0, 1], each image alone, with no randomness and without changing the arguments."""
        raise NotImplementedError

    def placement(self, parameters: dict[str, Tensor]) -> Tensor | None:
        """[batch, 3, 3]: the homography from a point of `apply`'s result to its input. Both run from -1 to 1."""
        return None

    def forward(self, pixels: Tensor, batch: Batch, generator: torch.Generator) -> tuple[Tensor, dict[str, Tensor]]:
        parameters = on_device(self.draw_own_rows(pixels.shape[1:], batch, generator), pixels.device)
        return self.apply(pixels, parameters), parameters

    def apply_to_canvas(self, pixels: Tensor, parameters: dict[str, Tensor]) -> Tensor:
        """A pipeline's first stage is handed the canvas as it is stored."""
        return self.apply(to_floats(pixels), parameters)

    def draw_own_rows(self, shape: Sequence[int], batch: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        """Each process draws for the whole batch and keeps its rows, so the number of processes changes no view."""
        aspect = torch.cat([batch.aspect] * distributed.processes())
        blank = torch.zeros((), dtype=torch.uint8).expand(len(aspect), *shape)
        drawn = self.draw(replace(Batch.of(blank), aspect=aspect), generator)
        rows = distributed.own_rows(len(batch))
        return {name: value[rows] for name, value in drawn.items()}


class ViewGenerator(nn.Module):
    """Turns a batch into named views.

    Write either `forward`, or its two halves `draw` and `render`. Only `render` is compiled and recorded with the step.
    """

    sizes: dict[str, int]
    """Each view's name and side. The first view's side is also the size of evaluation and export."""
    layouts: dict[str, Layout] = {}  # noqa: RUF012 - replaced by instances, never changed in place
    """For each view, the parameters that a term may predict."""
    groups: list[list[str]] = []  # noqa: RUF012
    """Views that share one encoder pass, and so its BatchNorm statistics. Any other view has a pass of its own."""
    replayable: bool = False
    """Whether it keeps no state in Python and reads no tensor's value, so that it may be recorded."""

    def __init__(self, context: Context | None = None) -> None:
        super().__init__()

    def draw(self, batch: Batch, generator: torch.Generator) -> Draws:
        """Every random choice, on the CPU."""
        raise NotImplementedError

    def render(self, pixels: Tensor, draws: Draws) -> dict[str, View]:
        """The views of the batch's pixels. The draws are now on the same device."""
        raise NotImplementedError

    def forward(self, batch: Batch, generator: torch.Generator) -> dict[str, View]:
        return self.render(batch.pixels, on_device(self.draw(batch, generator), batch.pixels.device))


def on_device(draws: Draws, device: torch.device) -> Draws:
    return tree_map_only(Tensor, lambda tensor: moved(tensor, device), draws)
