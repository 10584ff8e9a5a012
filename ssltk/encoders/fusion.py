"""A faster copy of an encoder, for inference: BatchNorm folded away, and weights stored as they are multiplied."""

import copy
import platform
from functools import partial
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from ssltk.hardware.precision import cpu_has_bf16

Network = TypeVar("Network", bound=nn.Module)
MOST_PIXELS_TO_ATTEND_PLAINLY = 448**2
TYPICAL_ROWS = 2048
"""oneDNN lays weights out for a number of rows, and they then serve any number."""


@torch.no_grad()
def fused(encoder: Network, pixels: Tensor, dtype: torch.dtype = torch.float32) -> Network:
    """To be run without gradients, under autocast to `dtype`. `pixels` are an example, on the encoder's device."""
    with torch.autocast(pixels.device.type, enabled=False):
        fast = _with_norms_folded(encoder, pixels[:1])
    on_x86 = pixels.is_cpu and torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
    by_onednn = on_x86 and (dtype == torch.float32 or (dtype == torch.bfloat16 and cpu_has_bf16()))
    # In bf16 on a CPU, timm's plain attention takes half the time of the fused one, while its scores fit in the cache.
    plain_attention = by_onednn and dtype == torch.bfloat16 and pixels[0, 0].numel() <= MOST_PIXELS_TO_ATTEND_PLAINLY
    for layer in fast.modules():
        if hasattr(layer, "fused_attn"):
            layer.fused_attn = layer.fused_attn and not plain_attention  # type: ignore[assignment]
        if type(layer) is nn.Linear and layer.weight.dtype == torch.float32:
            weight, bias = layer.weight.to(dtype), None if layer.bias is None else layer.bias.to(dtype)
            if by_onednn:  # torch gives float32 to MKL, which runs at half of oneDNN's speed on AMD's processors.
                weight = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS)
            layer.forward = partial(_linear, layer, weight, bias)  # type: ignore[method-assign]
    return fast


def _linear(layer: nn.Linear, weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    device = x.device.type
    wanted = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    if wanted != weight.dtype:  # The model has switched autocast off for this layer.
        return nn.Linear.forward(layer, x)
    if weight.is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise(x.to(wanted), weight, bias, "none", [], "")
    return nn.functional.linear(x, weight, bias)


def _with_norms_folded(encoder: Network, pixels: Tensor) -> Network:
    """A copy. Nothing is folded if any layer would then differ, as a convolution that is read by itself would."""
    fast = _sharing_weights(encoder)
    if not any(type(module) is nn.BatchNorm2d for module in fast.modules()):
        return fast
    calls: list[tuple[nn.Module, Tensor, Tensor]] = []
    hooks = [
        module.register_forward_hook(lambda module, inputs, output: calls.append((module, inputs[0], output)))
        for module in fast.modules()
        if type(module) in (nn.Conv2d, nn.BatchNorm2d)
    ]
    expected = fast(pixels)
    for hook in hooks:
        hook.remove()
    for (conv, _, made), (norm, taken, _) in pairwise(calls):
        if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d) and taken is made:
            _fold(conv, norm)
    same = all((x - expected[name]).norm() <= 1e-4 * expected[name].norm() for name, x in fast(pixels).items())
    return fast if same else _sharing_weights(encoder)


def _sharing_weights(encoder: Network) -> Network:
    return copy.deepcopy(encoder, {id(parameter): parameter for parameter in encoder.parameters()})


def _fold(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
    if norm.running_mean is not None and norm.running_var is not None:
        statistics = norm.running_mean, norm.running_var, norm.eps
        conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics, norm.weight, norm.bias)
        norm.forward = nn.Identity().forward  # type: ignore[method-assign]  # The module stays, and so does its tap.
