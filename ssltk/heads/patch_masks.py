"""Choose the patches to hide. Each image's count is known beforehand, so that no shape depends on the draw."""

import math

import torch
from einops import rearrange
from torch import Tensor

from ssltk.contracts.context import Context
from ssltk.contracts.encoder import no_patches
from ssltk.contracts.step import Step
from ssltk.errors import UserError

BLOCKS, WIDEST = 4, 1 / 0.3


def patch_size(context: Context) -> int:
    patch = getattr(context.encoder, "patch_size", None)
    if not patch:
        raise no_patches(getattr(context.encoder, "name", type(context.encoder).__name__))
    return patch


def patches_a_side(side: int, patch: int) -> int:
    if side % patch or side < 2 * patch:
        fitting = max(round(side / patch), 2) * patch
        raise UserError(
            f"hides whole patches of {patch} px, so the views' side must be a multiple of {patch} and at least "
            f"{2 * patch}, and it is {side}. Use {fitting} (views.size, times each share in schedule.resolution)."
        )
    return side // patch


def lowest(scores: Tensor, counts: Tensor | int) -> Tensor:
    """True at the `counts` lowest of each row's scores."""
    return scores.argsort(dim=1, stable=True).argsort(dim=1) < counts


def block_mask(step: Step, grid: int, counts: Tensor) -> Tensor:
    """[batch, grid²]: a few rectangles of random place and shape grow until they hide `counts` [batch] patches."""
    y, x, shape, size = rearrange(step.random(BLOCKS, 4), "b k n -> n b k 1 1")
    places = (torch.arange(grid, device=counts.device) + 0.5) / grid
    stretch = ((shape - 0.5) * math.log(WIDEST)).exp()
    distance = torch.maximum((places[:, None] - y).abs() * stretch, (places - x).abs() / stretch) / (0.5 + size)
    return lowest(distance.amin(1).flatten(1), counts[:, None])
