"""schedule.resolution: the early stages of a run see smaller views, which cost a fraction of the full ones."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch.nn.functional as F
from einops import rearrange

from ssltk.contracts.batch import View


def share_at(shares: Sequence[float], step: int, steps: int) -> float:
    """The stages are equally long. They are counted from the end, so that even the shortest run ends in the last."""
    return shares[-1 - (steps - 1 - step) * len(shares) // steps]


def reduced_side(side: int, share: float) -> int:
    return max(round(side * share), 1)


def reduced(views: dict[str, View], share: float) -> dict[str, View]:
    return views if share == 1 else {name: _reduced(view, share) for name, view in views.items()}


def _reduced(view: View, share: float) -> View:
    """A patch keeps its size, so the mask gets a coarser grid, of which the same share is hidden."""
    full = view.pixels.shape[-1]
    side = reduced_side(full, share)
    smaller = replace(view, pixels=F.interpolate(view.pixels, side, mode="bilinear", antialias=True))
    if view.mask is None:
        return smaller
    grid = math.isqrt(view.mask.shape[1])
    coarse = max(grid * side // full, 1)
    fine = rearrange(view.mask.float(), "b (h w) -> b 1 h w", h=grid)
    hidden = F.interpolate(fine, coarse, mode="nearest-exact").flatten(1)
    if view.keep is None:
        return smaller.masked(hidden.bool())
    keep = max(round(view.keep * (coarse / grid) ** 2), 1)
    covered = hidden + F.interpolate(fine, coarse, mode="area").flatten(1)
    return smaller.masked(covered.argsort(dim=1, stable=True).argsort(dim=1) >= keep, keep)
