"""How unlike the good images each place of an image is, and from what score on an image is flagged.

A patch is as odd as it is far from the nearest in a memory of good patches, as in AnomalyDINO (Damm et al., 2025). That
distance is standardised by what held-out good images have at the same place, since rims are always a little odd.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ssltk import console
from ssltk.hardware.precision import without_tf32

SIDE, DEPTHS, WEIGHTS = 336, (2 / 3, 1.0), (1 / 3, 2 / 3)
MEMORY, TOP_SHARE, PRIOR_IMAGES = 8192, 0.01, 4
"""The patches that are kept, the share of an image's that make its score, and how far a place follows the others."""
WIDE, WIDE_WEIGHT = 7, 2.0


class Detector(nn.Module):
    """`memory` is [patches, dim], of stages that have these `widths`."""

    memory: Tensor
    usual: Tensor
    spread: Tensor
    """Of the distances of good images, each [stages, rows, columns]."""

    def __init__(self, memory: Tensor, widths: Sequence[int]) -> None:
        super().__init__()
        self.widths, self.threshold = list(widths), math.inf
        self.register_buffer("memory", memory)
        self.register_buffer("usual", torch.zeros(()))
        self.register_buffer("spread", torch.ones(()))

    def forward(self, patches: Tensor) -> tuple[Tensor, Tensor]:
        """Scores [images] and heat maps [images, rows, columns], from [images, rows, columns, dim]."""
        return _judged(self.distances(patches), self.usual, self.spread)

    def distances(self, patches: Tensor, hidden: Tensor | None = None) -> Tensor:
        """[images, stages, rows, columns]. `hidden` [memory] marks patches that may not be the nearest."""
        found = []
        for own, known in zip(patches.split(self.widths, -1), self.memory.split(self.widths, -1), strict=True):
            known = known if hidden is None else known[~hidden]
            # Each stage's patches are layer-normalised, so this is a cosine.
            cosines = (own @ known.T).amax(-1) / own.shape[-1]
            found.append((2 - 2 * cosines).clamp(min=1e-4).sqrt())
        return torch.stack(found, dim=1)


class Fitted(NamedTuple):
    detector: Detector
    scores: Tensor
    maps: Tensor
    """Of the good images, each judged without its own group."""


@torch.no_grad()
def fit_detector(
    images: Sequence[Tensor], groups: np.ndarray, widths: Sequence[int], false_alarms: float, device: torch.device
) -> Fitted:
    """`images` are the good ones' patches, each [rows, columns, dim]. They have two `groups` or more."""
    owners, count = torch.from_numpy(groups), images[0].shape[:2].numel()
    memory, sources = _remembered(images, owners)
    detector, sources = Detector(memory.to(device), widths), sources.to(device)
    found = []
    with console.progress("held out", len(images)) as advance, without_tf32():
        for patches, group in zip(images, groups.tolist(), strict=True):
            found.append(detector.distances(patches.to(device).float()[None], sources == group).cpu())
            advance(1)
    distances = torch.cat(found)
    scores, maps = torch.zeros(len(images)), torch.zeros(len(images), count).view(-1, *images[0].shape[:2])
    for group in owners.unique():
        own = owners == group
        scores[own], maps[own] = _judged(distances[own], *_by_place(distances[~own]))
    detector.usual, detector.spread = (values.to(device) for values in _by_place(distances))
    detector.threshold = threshold_for(scores, false_alarms)
    return Fitted(detector.eval(), scores, maps)


def threshold_for(scores: Tensor, false_alarms: float) -> float:
    """A new score exceeds the k-th largest of n like it with the chance k / (n + 1)."""
    return float(np.quantile(scores.numpy(), 1 - false_alarms, method="weibull"))


def auroc(scores: np.ndarray, faulty: np.ndarray) -> float:
    """The chance that a faulty one scores higher than a good one, with ties as a half."""
    good = np.sort(scores[~faulty])
    below = sum(good.searchsorted(scores[faulty], side).sum() for side in ("left", "right"))
    return float(below / 2 / len(good) / faulty.sum())


def _remembered(images: Sequence[Tensor], groups: Tensor) -> tuple[Tensor, Tensor]:
    """An equal number of random patches of each image, and each one's group."""
    generator, each = torch.Generator().manual_seed(0), max(MEMORY // len(images), 1)
    flat = [patches.flatten(0, 1) for patches in images]
    chosen = [patches[torch.randperm(len(patches), generator=generator)[:each]] for patches in flat]
    return torch.cat(chosen).float(), groups.repeat_interleave(len(chosen[0]))


def _by_place(distances: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the deviation at each place. With few images they stay near those of all places."""
    trust = len(distances) / (len(distances) + PRIOR_IMAGES)
    usual = torch.lerp(distances.mean((0, 2, 3))[:, None, None], distances.mean(0), trust)
    variance = _blurred((distances - usual).square().mean(0), 3)
    overall = distances.var((0, 2, 3), correction=0)[:, None, None]
    return usual, torch.lerp(overall, variance, trust).sqrt().clamp(min=1e-2)


def _judged(distances: Tensor, usual: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
    """A faint, wide fault shows in no one patch, so the heat map also counts each patch's surroundings."""
    stages = rearrange((distances - usual) / spread, "b s h w -> s b h w")
    odd = sum(weight * stage for weight, stage in zip(WEIGHTS, stages.unbind(), strict=True))
    assert isinstance(odd, Tensor)
    count = math.ceil(TOP_SHARE * odd.shape[1] * odd.shape[2])
    surroundings = _blurred(_blurred(odd[:, None], WIDE), WIDE)[:, 0]
    return odd.flatten(1).topk(count).values.mean(1), odd + WIDE_WEIGHT * surroundings


def _blurred(maps: Tensor, side: int) -> Tensor:
    return F.avg_pool2d(maps, side, 1, side // 2, count_include_pad=False)
