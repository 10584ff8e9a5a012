"""Resize a decoded image, by whichever library is faster at it."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

Pixels = Image.Image | np.ndarray
"""8-bit RGB in either form, or float32 [height, width, channels] from 0 to 1."""

# torch has Pillow's algorithm in vectorised form, about three times as fast and within a level or two of its result.
# Below these numbers of pixels its overhead outweighs that, and above them the copies that it needs are too large.
FEWEST, MOST = 96**2, 4096**2


def size_of(image: Pixels) -> tuple[int, int]:
    """Width and height."""
    return image.size if isinstance(image, Image.Image) else (image.shape[1], image.shape[0])


def resized(image: Pixels, width: int, height: int, mode: str) -> Tensor:
    """[height, width, channels], antialiased. It may share an array's memory."""
    before = size_of(image)
    floats = isinstance(image, np.ndarray) and image.dtype != np.uint8
    by_torch = floats or (mode in ("bilinear", "bicubic") and FEWEST <= before[0] * before[1] <= MOST)
    if before != (width, height) and not by_torch:
        image = as_image(image).resize((width, height), Image.Resampling[mode.upper()])
    pixels = torch.from_numpy(
        np.array(image) if isinstance(image, Image.Image) else np.require(image, None, ["C", "W"])
    )
    if size_of(image) == (width, height):
        return pixels
    mode = "bilinear" if mode == "bilinear" else "bicubic"
    pixels = F.interpolate(pixels[None].permute(0, 3, 1, 2), (height, width), mode=mode, antialias=True)
    return (pixels.clamp_(0, 1) if floats else pixels)[0].permute(1, 2, 0)


def as_image(image: Pixels) -> Image.Image:
    return image if isinstance(image, Image.Image) else Image.fromarray(image)
