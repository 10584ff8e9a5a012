"""Resampling and blurring are separable: one matrix for each axis of each image does the work."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

TILE = 16


def filter_axes(pixels: Tensor, vertical: Tensor, horizontal: Tensor) -> Tensor:
    """vertical @ image @ horizontal.T for each channel. The matrices are [batch, output, input]."""
    rows = rearrange(pixels, "b c h w -> b (c h) w") @ horizontal.mT.contiguous()
    return vertical[:, None] @ rearrange(rows, "b (c h) w -> b c h w", c=pixels.shape[1])


def resampling(start: Tensor, length: Tensor, inputs: int, outputs: int) -> Tensor:
    """Antialiased bilinear weights that stretch each image's [start, start + length) over `outputs` pixels."""
    start, scale = rearrange(start, "b -> b 1 1"), rearrange(length, "b -> b 1 1") / outputs
    sources = torch.arange(inputs, device=start.device) + 0.5
    centres = start + scale * (torch.arange(outputs, device=start.device)[:, None] + 0.5)
    inside = (sources > start) & (sources < start + scale * outputs)
    weights = (scale.clamp(min=1) - (sources - centres).abs_()).clamp_(min=0).mul_(inside)
    return weights.div_(weights.sum(-1, keepdim=True))


def blurred(pixels: Tensor, sigma: Tensor, kernel_size: int) -> Tensor:
    """A Gaussian blur, with the image reflected at its edges."""
    # A whole axis's matrix would be nearly all zeros, so one small matrix serves each tile of the axis in turn.
    radius, (height, width) = kernel_size // 2, pixels.shape[-2:]
    window = TILE + 2 * radius
    offsets = torch.arange(window, device=sigma.device) - torch.arange(TILE, device=sigma.device)[:, None] - radius
    exponents = -0.5 * (offsets / sigma[:, None, None]).square()
    # Tiny weights go too: a CPU is very slow to multiply denormal numbers.
    weights = exponents.masked_fill_((offsets.abs() > radius) | (exponents < -27), -torch.inf).softmax(-1)
    padded = F.pad(F.pad(pixels, (radius,) * 4, mode="reflect"), (0, -width % TILE, 0, -height % TILE))
    across = rearrange(padded.unfold(3, window, TILE), "b c h n window -> b (c h n) window") @ weights.mT
    across = across.view(*padded.shape[:3], -1)
    down = weights[:, None] @ rearrange(across.unfold(2, window, TILE), "b c n w window -> b (c n) window w")
    return rearrange(down, "b (c n) tile w -> b c (n tile) w", c=pixels.shape[1])[..., :height, :width].contiguous()
