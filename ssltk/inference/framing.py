"""From an image to the pixels that an encoder sees, and from a place in those back to the image."""

import hashlib
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ssltk.contracts.encoder import Encoder
from ssltk.data.bands import Bands
from ssltk.data.records import Record
from ssltk.data.resize import Pixels, resized, size_of

LONGEST_ASPECT, THUMBNAIL = 50, 24
WHOLE_BEYOND = {"auto": 2.0, "centre": math.inf, "whole": 0.0}
Window = tuple[float, float, float, float]
"""A frame's left, top, right and bottom, as shares of the upright image's width and height. A border lies outside."""


class Framed(NamedTuple):
    record: Record
    pixels: Tensor
    """[channels, height, width]: uint8 for RGB, and otherwise float32 from 0 to 1."""
    digest: bytes
    """Of the pixels, which a copy in another lossless format shares."""
    window: Window
    thumbnail: bytes
    """The whole image in grey, `THUMBNAIL` pixels a side, which shows near-duplicates whatever the model."""


@dataclass(frozen=True)
class Framing:
    """timm's evaluation transform, for any number of channels, and stopped before it normalises."""

    height: int
    width: int
    crop_pct: float = 1.0
    crop_mode: str = "squash"
    """ "center" fills the frame and cuts off the rest, "squash" stretches, and "border" fits the image inside."""
    interpolation: str = "bicubic"
    whole_beyond: float = math.inf
    """An image whose longer side is more than this many times its shorter is stretched to the frame, and not cut."""
    border: tuple[float, ...] = field(default=Encoder.border, repr=False)

    @classmethod
    def of(cls, encoder: Encoder) -> Self:
        (height, width), beyond = encoder.frame or (encoder.size, encoder.size), WHOLE_BEYOND[encoder.framing]
        border = encoder.border if encoder.crop_mode == "border" else cls.border  # Equal framings share their images.
        return cls(height, width, encoder.crop_pct, encoder.crop_mode, encoder.interpolation, beyond, border)

    def as_json(self) -> dict[str, Any]:
        """For a caller who prepares images without ssltk."""
        cut = {"crop_pct": self.crop_pct, "crop_mode": self.crop_mode, "interpolation": self.interpolation}
        return {
            "size": self.height if self.height == self.width else [self.height, self.width],
            **cut,
            **({"border": list(self.border)} if self.crop_mode == "border" else {}),
            "whole_beyond": None if math.isinf(self.whole_beyond) else self.whole_beyond,
        }

    def read(self, record: Record, bands: Bands) -> Framed:
        # A JPEG is reduced while decoding only as far as leaves the resize to decide the pixels.
        side = max(2 * round(max(self.height, self.width) / self.crop_pct), 512)
        image = bands.load(record.content, side)
        pixels, window = self(image)
        pixels = pixels.expand(bands.count, -1, -1).contiguous()
        return Framed(record, pixels, hashlib.sha256(pixels.numpy().data).digest()[:8], window, _thumbnail(image))

    def __call__(self, image: Pixels) -> tuple[Tensor, Window]:
        whole = size_of(image)
        if max(whole) > self.whole_beyond * min(whole):
            return resized(image, self.width, self.height, self.interpolation).permute(2, 0, 1), (0.0, 0.0, 1.0, 1.0)
        image = image if self.crop_mode != "center" else _without_long_ends(image)
        kept = size_of(image)
        width, height = self._resized(*kept)
        left, top = _margin(width, self.width), _margin(height, self.height)
        pixels = resized(image, width, height, self.interpolation).permute(2, 0, 1)
        pixels = pixels[:, max(top, 0) :, max(left, 0) :][:, : self.height, : self.width]
        if left < 0 or top < 0 or pixels.shape[1:] != (self.height, self.width):
            pixels = self._bordered(pixels, max(-left, 0), max(-top, 0))
        x0, x1 = _shares(left / width, (left + self.width) / width, kept[0] / whole[0])
        y0, y1 = _shares(top / height, (top + self.height) / height, kept[1] / whole[1])
        return pixels, (x0, y0, x1, y1)

    def _resized(self, width: int, height: int) -> tuple[int, int]:
        wide, high = int(self.width / self.crop_pct), int(self.height / self.crop_pct)
        if self.crop_mode == "squash":
            return wide, high
        if self.crop_mode == "border":
            ratio = max(width / wide, height / high)
            return max(round(width / ratio), 1), max(round(height / ratio), 1)
        if wide != high:  # timm rounds here, and torchvision truncates for a square.
            ratio = min(width / wide, height / high)
            return round(width / ratio), round(height / ratio)
        return max(int(high * width / height), wide), max(int(wide * height / width), high)

    def _bordered(self, pixels: Tensor, left: int, top: int) -> Tensor:
        # A crop that is larger than the image is padded with black, as torchvision pads it.
        fill = torch.tensor(self.border if self.crop_mode == "border" else (0.0,))[:, None, None]
        if len(fill) != len(pixels):
            fill = fill.mean()
        if pixels.dtype == torch.uint8:
            fill = (255 * fill).round()
        frame = (torch.zeros(len(pixels), self.height, self.width) + fill).to(pixels.dtype)
        frame[:, top : top + pixels.shape[1], left : left + pixels.shape[2]] = pixels
        return frame


def patch_boxes(windows: Tensor, rows: int, columns: int) -> Tensor:
    """[images, rows, columns, 4] from [images, 4]: each patch's own window in its image."""
    left, top, right, bottom = windows[:, :, None, None].unbind(1)
    xs = left + (right - left) * torch.linspace(0, 1, columns + 1)
    ys = top + (bottom - top) * torch.linspace(0, 1, rows + 1)[:, None]
    return torch.stack(torch.broadcast_tensors(xs[..., :-1], ys[:, :-1], xs[..., 1:], ys[:, 1:]), dim=-1)


def as_thumbnails(values: bytearray) -> Tensor:
    """[images, side, side], from the thumbnails of some `Framed` images in a row."""
    return torch.from_numpy(np.frombuffer(values, np.uint8).reshape(-1, THUMBNAIL, THUMBNAIL))


def _thumbnail(image: Pixels) -> bytes:
    """From its darkest to its brightest, so that eight bits serve an image of any contrast."""
    if isinstance(image, Image.Image):
        grey = image.convert("L")
    else:
        grey = Image.fromarray(image @ np.full(image.shape[2], 1 / image.shape[2], np.float32))
    values = np.asarray(grey.resize((THUMBNAIL, THUMBNAIL), Image.Resampling.BILINEAR, reducing_gap=4), np.float32)
    values = values - values.min()
    return (values * (255 / max(values.max(), 1e-4)) + 0.5).astype(np.uint8).tobytes()


def _margin(side: int, frame: int) -> int:
    """What is cut off before the frame or, if negative, added. They round as torchvision's and timm's crops do."""
    return round((side - frame) / 2) if side >= frame else -((frame - side) // 2)


def _shares(start: float, end: float, kept: float) -> tuple[float, float]:
    """From shares of an image's middle, which is `kept` of it, to shares of the whole."""
    return (1 - kept) / 2 + kept * start, (1 - kept) / 2 + kept * end


def _without_long_ends(image: Pixels) -> Pixels:
    """A very long, thin image would be enlarged whole before its centre is cut out."""
    width, height = size_of(image)
    left, top = max(width - LONGEST_ASPECT * height, 0) // 2, max(height - LONGEST_ASPECT * width, 0) // 2
    if not left and not top:
        return image
    if isinstance(image, Image.Image):
        return image.crop((left, top, width - left, height - top))
    return image[top : height - top, left : width - left]
