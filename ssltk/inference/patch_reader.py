"""A vector for each patch of a whole image, from several of a model's stages."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ssltk.data.records import as_digests
from ssltk.errors import UserError
from ssltk.inference.features import FeatureTable
from ssltk.inference.forward import Tap, forward
from ssltk.inference.framing import Framed, Framing, as_thumbnails
from ssltk.inference.model import Model

MULTIPLE, FEWEST_PATCHES, MOST_PATCHES = 16, 2, 2000
LARGEST_ZOOM, LEAST_SIDE = 2.8, 96


class PatchReader:
    """Shows a model images of `size`, a width and a height, in a frame of their shape and of about `side`² pixels.

    It reads the stages that lie at `depths`, from 0 to 1. A model that takes one size only sees that.
    """

    def __init__(self, model: Model, size: tuple[int, int], side: int, depths: Sequence[float]) -> None:
        self.model = _reframed(model, size, side)
        self.frame = self.model.framing.height, self.model.framing.width
        grids = {name: grid for name in self.model.example if (grid := self._grid_of(name))}
        stages = [name for name in grids if name != "patches"] or list(grids)
        if not stages:
            raise UserError("the model gives no grid of patches, so it cannot say where. Use a ViT or a CNN.")
        chosen = [stages[max(math.ceil(depth * len(stages) - 0.01), 1) - 1] for depth in depths]
        self.taps = [Tap(name, "none") for name in chosen]
        self.widths = [tap.example(self.model).shape[-1] for tap in self.taps]
        rows, columns = max(grids[name] for name in chosen)
        while rows * columns > MOST_PATCHES:
            rows, columns = math.ceil(rows / 2), math.ceil(columns / 2)
        self.grid = rows, columns

    def read(self, images: Iterable[Framed]) -> Iterator[tuple[Framed, Tensor]]:
        """Each image with its patches: [rows, columns, dim], on the model's device."""
        for batch, vectors in forward([(self.model, tap) for tap in dict.fromkeys(self.taps)], images):
            for row, image in enumerate(batch):
                stages = [vectors[self.model, tap][row : row + 1] for tap in self.taps]
                if not all(stage.sum().isfinite() for stage in stages):
                    raise UserError(f"the model gives NaN or infinite features for {image.record.name}. Use another.")
                yield image, self._joined([stage.to(self.model.device) for stage in stages])[0]

    def of_layers(self, layers: dict[str, Tensor]) -> Tensor:
        """[images, rows, columns, dim], from the encoder's own output."""
        return self._joined([tap.vectors(layers, self.frame) for tap in self.taps])

    def _joined(self, stages: list[Tensor]) -> Tensor:
        return torch.cat([F.layer_norm(_on_grid(stage, self.grid), stage.shape[-1:]) for stage in stages], dim=-1)

    def _grid_of(self, layer: str) -> tuple[int, int] | None:
        with suppress(UserError):
            rows, columns = Tap(layer, "none").example(self.model).shape[1:3]
            return (rows, columns) if rows * columns > 1 else None
        return None


def side_for(size: tuple[int, int], usual: int) -> int:
    """A small image is enlarged, so that a patch is a small part of it, but only as far as that helps."""
    return min(usual, max(round(LARGEST_ZOOM * math.sqrt(size[0] * size[1])), LEAST_SIDE))


def table_of(images: Sequence[Framed], vectors: Sequence[Tensor]) -> FeatureTable:
    """What `groups` needs, without another pass of the model. `vectors` has one for each image."""
    digests = as_digests(image.digest for image in images)
    thumbnails = as_thumbnails(bytearray().join(image.thumbnail for image in images))
    return FeatureTable([x.record for x in images], torch.stack(list(vectors)), digests, digests, thumbnails=thumbnails)


def _reframed(model: Model, size: tuple[int, int], side: int) -> Model:
    encoder = model.encoder
    step, stretch = encoder.patch_size or MULTIPLE, math.sqrt(size[0] / size[1])
    height, width = (step * max(round(length / step), FEWEST_PATCHES) for length in (side / stretch, side * stretch))
    with suppress(RuntimeError, AssertionError, ValueError, IndexError, UserError):
        wanted = model.in_frame(Framing(height, width, interpolation=encoder.interpolation))
        if wanted.example:
            return wanted
    return model.in_frame(Framing(encoder.size, encoder.size, interpolation=encoder.interpolation))


def _on_grid(patches: Tensor, grid: tuple[int, int]) -> Tensor:
    if patches.shape[1:3] == grid:
        return patches
    maps = rearrange(patches, "b h w c -> b c h w")
    if (factor := maps.shape[2] // grid[0]) > 1:
        maps = F.avg_pool2d(maps, min(factor, maps.shape[3]))
    return rearrange(F.interpolate(maps, grid, mode="bilinear"), "b c h w -> b h w c")
