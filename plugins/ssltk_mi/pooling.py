"""Reduce a layer's output to a few places, for the critic."""

import torch
from einops import einsum, rearrange
from torch import Tensor


def pooled(layer: Tensor, sides: tuple[int, ...]) -> Tensor:
    """[batch, values], from a map averaged to `sides` = (height, width), tokens averaged to (runs,), or a vector."""
    if layer.ndim == 4:
        down, across = _averages(layer, layer.shape[2], sides[0]), _averages(layer, layer.shape[3], sides[1])
        places = einsum(layer, down, across, "b c h w, y h, x w -> b y x c")
        return rearrange(places, "b y x c -> b (y x c)")
    if layer.ndim == 3:
        return rearrange(_averages(layer, layer.shape[1], sides[0]) @ layer, "b n c -> b (c n)")
    return layer


def _averages(like: Tensor, length: int, count: int) -> Tensor:
    """[count, length]: the windows of adaptive average pooling, which Apple's GPUs refuse where they are uneven."""
    place, window = torch.arange(length, device=like.device), torch.arange(count, device=like.device)[:, None]
    inside = ((place + 1) * count > window * length) & (place * count < (window + 1) * length)
    return (inside / inside.sum(1, keepdim=True)).to(like.dtype)
