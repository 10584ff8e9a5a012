"""Resize a decoded image, by whichever library is faster at it."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

# torch has Pillow's algorithm in vectorised form, about three times as fast and within a level or two of its result.
# Below these numbers of pixels its overhead outweighs that, and above them the copies that it needs are too large.
FEWEST, MOST = 96**2, 4096**2


def resized(image: Image.Image, width: int, height: int, mode: str) -> Tensor:
    """uint8 [height, width, 3], antialiased."""
    by_torch = mode in ("bilinear", "bicubic") and FEWEST <= image.width * image.height <= MOST
    if image.size != (width, height) and not by_torch:
        image = image.resize((width, height), Image.Resampling[mode.upper()])
    pixels = torch.from_numpy(np.array(image))
    if image.size == (width, height):
        return pixels
    return F.interpolate(pixels[None].permute(0, 3, 1, 2), (height, width), mode=mode, antialias=True)[0].permute(
        1, 2, 0
    )
