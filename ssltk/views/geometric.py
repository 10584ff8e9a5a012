"""Augmentations that move pixels."""

import math
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from ssltk.contracts.batch import Batch, Continuous, Discrete, to_floats
from ssltk.contracts.context import Context
from ssltk.contracts.views import Augmentation
from ssltk.errors import UserError
from ssltk.hardware.devices import may_read
from ssltk.recipe.options import Share
from ssltk.views.draws import Interval, coin, uniform
from ssltk.views.separable import filter_axes, resampling
from ssltk.views.subsets import where_applied

ATTEMPTS = 10
LARGE_CANVAS = 64
"""From this side up, a CPU resizes bytes image by image faster than it multiplies the batch's matrices."""


def affine(xx: Tensor, xy: Tensor, x: Tensor, yx: Tensor, yy: Tensor, y: Tensor) -> Tensor:
    """[batch, 3, 3] from the entries of its first two rows."""
    zero = torch.zeros_like(xx)
    return torch.stack([xx, xy, x, yx, yy, y, zero, zero, zero + 1], dim=1).unflatten(1, (3, 3))


class _Cutting(Augmentation):
    """Cuts out a "box", given as centre x, centre y, width and height in shares of the image, and resizes it."""

    resizes = True
    replayable = True

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.size = context.size

    def apply(self, pixels: Tensor, parameters: dict[str, Tensor]) -> Tensor:  # type: ignore[override]
        height, width = pixels.shape[-2:]
        left, top, wide, tall = self._in_pixels(parameters["box"], pixels).unbind(1)
        vertical, horizontal = resampling(top, tall, height, self.size), resampling(left, wide, width, self.size)
        return filter_axes(pixels, vertical, horizontal).clamp_(0, 1)

    def apply_to_canvas(self, pixels: Tensor, parameters: dict[str, Tensor]) -> Tensor:
        if not may_read(pixels) or pixels.shape[-1] < LARGE_CANVAS:
            return super().apply_to_canvas(pixels, parameters)
        boxes = self._in_pixels(parameters["box"], pixels).int().tolist()
        crops = (pixels[row : row + 1, :, y : y + h, x : x + w] for row, (x, y, w, h) in enumerate(boxes))
        return to_floats(torch.cat([F.interpolate(crop, self.size, mode="bilinear", antialias=True) for crop in crops]))

    def placement(self, parameters: dict[str, Tensor]) -> Tensor:
        x, y, width, height = parameters["box"].unbind(1)
        return affine(width, 0 * x, 2 * x - 1, 0 * y, height, 2 * y - 1)

    @staticmethod
    def _in_pixels(box: Tensor, pixels: Tensor) -> Tensor:
        """Left, top, width and height."""
        (x, y, w, h), (height, width) = box.unbind(1), pixels.shape[-2:]
        return torch.stack([(x - w / 2) * width, (y - h / 2) * height, w * width, h * height], dim=1).round()

    @staticmethod
    def _box(batch: Batch, extent: Tensor, placement: Tensor) -> Tensor:
        """Snap `extent` [batch, 2] to whole pixels, and put it at `placement`, from 0 to 1, of the room left."""
        canvas = torch.tensor(batch.pixels.shape[:-3:-1])
        length = (extent * canvas).round().clamp(min=1)
        start = (placement * (canvas - length + 1)).floor().minimum(canvas - length)
        return torch.cat([(start + length / 2) / canvas, length / canvas], dim=1)


class Crop(_Cutting):
    """A random resized crop. `scale` is its share of the area, and `ratio` its width over its height."""

    predictable = {"box": Continuous(4)}  # noqa: RUF012

    def __init__(self, context: Context, *, scale: Interval = (0.2, 1.0), ratio: Interval = (3 / 4, 4 / 3)) -> None:
        super().__init__(context)
        if scale[1] > 1:
            raise UserError(f"scale is a share of the area, so {scale[1]} is too large. Use at most 1.")
        self.scale, self.ratio = scale, ratio

    def draw(self, batch: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        count, aspect = len(batch), batch.aspect[:, None]
        narrow, wide = map(math.log, self.ratio)
        area = uniform(*self.scale, count, ATTEMPTS, generator=generator)
        shape = uniform(narrow, wide, count, ATTEMPTS, generator=generator).exp() / aspect
        tries = torch.stack([area * shape, area / shape], dim=-1).sqrt()
        # As in torchvision, the first try that fits wins, and the last resort is the largest centred crop.
        nearest = aspect.clamp(*self.ratio) / aspect
        tries = torch.cat([tries, torch.stack([nearest, 1 / nearest], dim=-1).clamp(max=1)], dim=1)
        first = (tries < 1 + 0.5 / batch.pixels.shape[-1]).all(-1).int().argmax(1)
        placement = torch.where(first[:, None] < ATTEMPTS, torch.rand(count, 2, generator=generator), 0.5)
        return {"box": self._box(batch, tries[torch.arange(count), first].clamp(max=1), placement)}


class CenterCrop(_Cutting):
    """The central square, whose side is `share` of the image's shorter one."""

    def __init__(self, context: Context, *, share: Annotated[float, Field(gt=0, le=1)] = 1.0) -> None:
        super().__init__(context)
        self.share = share

    def draw(self, batch: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        extent = self.share * torch.stack([1 / batch.aspect, batch.aspect], dim=1).clamp(max=1)
        return {"box": self._box(batch, extent, torch.tensor(0.5))}


class Flip(Augmentation):
    """Mirror left and right."""

    predictable = {"applied": Discrete(2)}  # noqa: RUF012
    replayable = True

    def __init__(self, context: Context, *, p: Share = 0.5) -> None:
        super().__init__()
        self.p = p

    def draw(self, batch: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        return {"applied": coin(self.p, len(batch), generator)}

    def apply(self, pixels: Tensor, parameters: dict[str, Tensor]) -> Tensor:  # type: ignore[override]
        return where_applied(parameters["applied"], lambda chosen: chosen.flip(-1), pixels)

    def placement(self, parameters: dict[str, Tensor]) -> Tensor:
        sign = 1.0 - 2 * parameters["applied"]
        zero = torch.zeros_like(sign)
        return affine(sign, zero, zero, zero, zero + 1, zero)


class QuarterTurn(Augmentation):
    """Turn anticlockwise by 0, 90, 180 or 270 degrees, each as likely as the others."""

    predictable = {"turns": Discrete(4)}  # noqa: RUF012
    replayable = True

    def draw(self, batch: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        return {"turns": torch.randint(4, (len(batch),), generator=generator)}

    def apply(self, pixels: Tensor, parameters: dict[str, Tensor]) -> Tensor:  # type: ignore[override]
        turns = parameters["turns"]
        pixels = where_applied(turns % 2, lambda chosen: chosen.rot90(1, (-2, -1)).contiguous(), pixels)
        return where_applied(turns // 2, lambda chosen: chosen.flip(-2, -1), pixels)

    def placement(self, parameters: dict[str, Tensor]) -> Tensor:
        angle = parameters["turns"] * (math.pi / 2)
        cos, sin = angle.cos().round(), angle.sin().round()
        return affine(cos, -sin, 0 * cos, sin, cos, 0 * cos)
