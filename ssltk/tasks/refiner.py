"""Correct a segmenter's coarse logits at each pixel, from the edges and the texture around it."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

LOWEST, GAIN, FLAT = -10.0, 3.0, 0.01
"""A log-probability's floor, what brings the cues to the order of 1, and the variance under which there is no edge."""
CELLS, HIDDEN, REACH = (2, 5), 64, 7
NEIGHBOURS = [(r * down, r * right) for r in (1, 2, 4, REACH) for down in (-1, 0, 1) for right in (-1, 0, 1)]
NEIGHBOURS = [offset for offset in NEIGHBOURS if any(offset)]


class Refiner(nn.Module):
    """A small MLP on `cues`. Texture finds what is thinner than a patch, and elsewhere only overfits."""

    def __init__(self, classes: int, texture: bool) -> None:
        super().__init__()
        self.classes, self.texture = classes, texture
        self.inputs = (2 + len(CELLS)) * classes + len(NEIGHBOURS) * texture
        self.hidden, self.output = nn.Linear(self.inputs, HIDDEN), nn.Linear(HIDDEN, classes)
        nn.init.zeros_(self.output.weight)

    def forward(self, cues: Tensor) -> Tensor:
        """From [..., cues] to logits [..., classes]."""
        return GAIN * cues[..., : self.classes] + self.output(self.hidden(cues[..., : self.inputs]).relu())


def cues(logits: Tensor, pixels: Tensor, texture: bool = True) -> Tensor:
    """[images, height, width, cues], from coarse logits and pixels [images, channels, height, width] from 0 to 1.

    They are the log-probabilities, the probabilities, what guided filters change in those, and with `texture` how
    much brighter each of some neighbours is.
    """
    height, width = pixels.shape[-2:]
    logs = F.interpolate(logits, (height, width), mode="bilinear").log_softmax(1).clamp(min=LOWEST)
    probabilities, grey = logs.exp(), pixels.mean(1, keepdim=True)
    grey = grey - _overall(grey)
    grey = grey / (_overall(grey.square()).sqrt() + 0.02)
    planes = [logs / GAIN, probabilities]
    planes += [GAIN * (guided_filter(probabilities, grey, cell) - probabilities) for cell in CELLS]
    if texture:
        padded = F.pad(grey, (REACH,) * 4, mode="replicate")
        around = [padded[..., REACH + y : REACH + y + height, REACH + x : REACH + x + width] for y, x in NEIGHBOURS]
        planes.append(GAIN * (torch.cat(around, dim=1) - grey))
    return rearrange(torch.cat(planes, dim=1), "b c h w -> b h w c")


def guided_filter(maps: Tensor, guide: Tensor, cell: int) -> Tensor:
    """He and Sun's fast form (2015): within three cells a side, each map becomes a linear function of the guide."""
    size = guide.shape[-2:]

    def local(values: Tensor) -> Tensor:
        cells = F.avg_pool2d(values, (min(cell, size[0]), min(cell, size[1])))
        return F.avg_pool2d(F.pad(cells, (1, 1, 1, 1), mode="replicate"), 3, 1)

    mean_guide, means = local(guide), local(maps)
    slopes = (local(guide * maps) - mean_guide * means) / (local(guide.square()) - mean_guide.square() + FLAT)
    slopes, offsets = (F.interpolate(x, size, mode="bilinear") for x in (slopes, means - slopes * mean_guide))
    return slopes * guide + offsets


def _overall(maps: Tensor) -> Tensor:
    """Rows first, since onnxruntime loses digits in one long sum."""
    return maps.mean(3, keepdim=True).mean(2, keepdim=True)
