"""Resize and crop images for an encoder in eval mode, as timm's evaluation transform does."""

from collections.abc import Iterable, Iterator

import torch
from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN
from timm.data.transforms import center_crop_or_pad
from torch import Tensor
from torchvision.transforms.functional import center_crop

from ssltk.contracts.encoder import Encoder
from ssltk.data.bands import Bands
from ssltk.data.records import Record
from ssltk.data.resize import Pixels, resized, size_of
from ssltk.data.unreadable import Skipped, readable
from ssltk.hardware.devices import choose_device

Framed = tuple[Record, Tensor]
LONGEST_ASPECT = 50


def frame(records: Iterable[Record], encoder: Encoder, size: int, bands: Bands, skipped: Skipped) -> Iterator[Framed]:
    """Each readable record with its [channels, size, size]: uint8 for RGB, and otherwise float32 from 0 to 1."""
    framing = Framing(size, encoder.crop_pct, encoder.crop_mode, encoder.interpolation)
    # A JPEG is reduced while decoding only as far as leaves the resize to decide the pixels.
    side = max(2 * round(size / encoder.crop_pct), 512)

    def framed(record: Record) -> Tensor:
        return framing(bands.load(record.content, side)).expand(bands.count, -1, -1)

    return readable(records, framed, skipped, torch.get_num_threads(), ahead=choose_device().type != "cpu")


class Framing:
    """timm's evaluation transform, for any number of channels, and stopped before it normalises."""

    def __init__(self, size: int, crop_pct: float, crop_mode: str, interpolation: str) -> None:
        self.size, self.side = size, int(size / crop_pct)
        self.crop_mode, self.interpolation = crop_mode, interpolation

    def __call__(self, image: Pixels) -> Tensor:
        """[channels, size, size]."""
        image = _without_long_ends(image)
        shape = size_of(image)
        if self.crop_mode == "squash":
            width = height = self.side
        elif self.crop_mode == "border":
            ratio = max(shape) / self.side
            width, height = (max(round(side / ratio), 1) for side in shape)
        else:
            width, height = (int(self.side * side / min(shape)) for side in shape)
        pixels = resized(image, width, height, self.interpolation).permute(2, 0, 1)
        if self.crop_mode != "border":
            return center_crop(pixels, [self.size, self.size])
        fill = torch.tensor(IMAGENET_DEFAULT_MEAN)[:, None, None]
        fill = (255 * fill).round() if pixels.dtype == torch.uint8 else fill if len(pixels) == 3 else fill.mean()
        return (center_crop_or_pad(pixels - fill, [self.size, self.size]) + fill).to(pixels.dtype)


def _without_long_ends(image: Pixels) -> Pixels:
    """A very long, thin image would be enlarged whole before its centre is cut out."""
    width, height = size_of(image)
    left, top = max(width - LONGEST_ASPECT * height, 0) // 2, max(height - LONGEST_ASPECT * width, 0) // 2
    if not left and not top:
        return image
    if isinstance(image, Image.Image):
        return image.crop((left, top, width - left, height - top))
    return image[top : height - top, left : width - left]
