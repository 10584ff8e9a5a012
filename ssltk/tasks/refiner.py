"""Correct a segmenter's coarse logits at each pixel, from the edges and the lines around it."""

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

LOWEST, GAIN, FLAT = -10.0, 3.0, 0.01
"""A log-probability's floor, what brings the cues to the order of 1, and the variance under which there is no edge."""
HIDDEN, FINE, COARSE = 64, 2, 5
LINES, ANGLES, REACH = ((0.8, 3.0), (1.6, 4.0)), 6, 7
"""The width and the length of each kind of line that is looked for, in pixels."""
CUES_A_CLASS, CUES_OF_LINES = 6, 5 * len(LINES)


class Refiner(nn.Module):
    """A small MLP on each pixel's cues. It is not shown the colours themselves, which a few images would overfit."""

    filters: Tensor

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.classes = classes
        self.hidden, self.output = nn.Linear(CUES_A_CLASS * classes + CUES_OF_LINES, HIDDEN), nn.Linear(HIDDEN, classes)
        nn.init.zeros_(self.output.weight)
        self.register_buffer("filters", _line_filters())

    def forward(self, cues: Tensor) -> Tensor:
        """From [..., cues] to logits [..., classes]."""
        return GAIN * cues[..., : self.classes] + self.output(self.hidden(cues).relu())

    def cues(self, logits: Tensor, pixels: Tensor) -> Tensor:
        """[images, height, width, cues], from coarse logits and pixels [images, channels, height, width] from 0 to 1.

        They are the log-probabilities, the probabilities, what guided filters change in those, and the lines.
        """
        logs = F.interpolate(logits, pixels.shape[-2:], mode="bilinear").log_softmax(1).clamp(min=LOWEST)
        probabilities, mean, middle = logs.exp(), pixels.mean(1, keepdim=True), pixels.shape[1] // 2
        grey, *hues = map(_standardised, (mean, pixels[:, :1] - pixels[:, -1:], pixels[:, middle : middle + 1] - mean))
        guides = [(grey, FINE), (grey, COARSE), *((hue, COARSE) for hue in hues)]
        changes = [GAIN * (guided_filter(probabilities, *guide) - probabilities) for guide in guides]
        planes = torch.cat([logs / GAIN, probabilities, *changes, self._lines(grey)], dim=1)
        return rearrange(planes, "b c h w -> b h w c")

    def _lines(self, grey: Tensor) -> Tensor:
        """How bright and how dark a line is at any angle, and how the dark one stands out from those nearby."""
        found = F.conv2d(F.pad(grey, (REACH,) * 4, mode="replicate"), self.filters)
        found = 4 * rearrange(found, "b (kind angle) h w -> b kind angle h w", angle=ANGLES)
        dark = found.amin(2)
        usual = F.interpolate(_cells(dark, 8), dark.shape[-2:], mode="bilinear")
        darkest = -F.max_pool2d(-dark, 5, 1, 2)
        return torch.cat([found.amax(2), dark, found.mean(2), dark - darkest, dark - usual], dim=1)


def guided_filter(maps: Tensor, guide: Tensor, cell: int) -> Tensor:
    """He and Sun's fast form (2015): within three cells a side, each map becomes a linear function of the guide."""

    def local(values: Tensor) -> Tensor:
        return F.avg_pool2d(F.pad(_cells(values, cell), (1, 1, 1, 1), mode="replicate"), 3, 1)

    mean_guide, means, size = local(guide), local(maps), guide.shape[-2:]
    slopes = (local(guide * maps) - mean_guide * means) / (local(guide.square()) - mean_guide.square() + FLAT)
    slopes, offsets = (F.interpolate(x, size, mode="bilinear") for x in (slopes, means - slopes * mean_guide))
    return slopes * guide + offsets


def _line_filters() -> Tensor:
    """[kinds x angles, 1, side, side]: the mean along a line, less that of a line three times as wide."""
    y, x = torch.meshgrid(*[torch.arange(-REACH, REACH + 1.0)] * 2, indexing="ij")

    def ridge(angle: float, width: float, length: float) -> Tensor:
        along, across = x * math.cos(angle) + y * math.sin(angle), y * math.cos(angle) - x * math.sin(angle)
        weights = torch.exp(-((along / length) ** 2 + (across / width) ** 2) / 2)
        return weights / weights.sum()

    angles = [index * math.pi / ANGLES for index in range(ANGLES)]
    filters = [ridge(a, width, length) - ridge(a, 3 * width, length) for width, length in LINES for a in angles]
    return torch.stack(filters)[:, None]


def _cells(maps: Tensor, side: int) -> Tensor:
    return F.avg_pool2d(maps, (min(side, maps.shape[2]), min(side, maps.shape[3])))


def _standardised(plane: Tensor) -> Tensor:
    """Rows are averaged first, since onnxruntime loses digits in one long sum."""
    plane = plane - plane.mean(3, keepdim=True).mean(2, keepdim=True)
    return plane / (plane.square().mean(3, keepdim=True).mean(2, keepdim=True).sqrt() + 0.02)
