"""Resampling and blurring are separable: one matrix for each axis of each image does the work."""

import torch
from einops import rearrange
from torch import Tensor


def filter_axes(pixels: Tensor, vertical: Tensor, horizontal: Tensor) -> Tensor:
    """vertical @ image @ horizontal.T for each channel. The matrices are [batch, output, input]."""
    rows = rearrange(pixels, "b c h w -> b (c h) w") @ horizontal.mT
    return vertical[:, None] @ rearrange(rows, "b (c h) w -> b c h w", c=pixels.shape[1])


def resampling(start: Tensor, length: Tensor, inputs: int, outputs: int) -> Tensor:
    """Antialiased bilinear weights that stretch each image's [start, start + length) over `outputs` pixels."""
    start, scale = rearrange(start, "b -> b 1 1"), rearrange(length, "b -> b 1 1") / outputs
    sources = torch.arange(inputs, device=start.device) + 0.5
    centres = start + scale * (torch.arange(outputs, device=start.device)[:, None] + 0.5)
    inside = (sources > start) & (sources < start + scale * outputs)
    weights = (scale.clamp(min=1) - (sources - centres).abs_()).clamp_(min=0).mul_(inside)
    return weights.div_(weights.sum(-1, keepdim=True))


def blurring(sigma: Tensor, side: int, kernel_size: int) -> Tensor:
    """Gaussian weights, with the image reflected at its edges."""
    offsets = torch.arange(kernel_size, device=sigma.device) - kernel_size // 2
    kernels = (-0.5 * (offsets / sigma[:, None]).square()).softmax(-1)
    kernels = kernels * (kernels > 1e-12)  # A CPU is very slow to multiply denormal numbers.
    sources = (torch.arange(side, device=sigma.device)[:, None] + offsets).abs()
    sources = (side - 1) - (side - 1 - sources).abs()
    shape = (len(sigma), side, kernel_size)
    return sigma.new_zeros(len(sigma), side, side).scatter_add_(
        2, sources.expand(shape), kernels[:, None].expand(shape)
    )
