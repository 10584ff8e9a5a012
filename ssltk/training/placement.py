"""Fit a method to its device, its precision and its number of processes."""

from functools import partial

import torch
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn

from ssltk.hardware import to_channels_last
from ssltk.training.assembly import Method


def place(method: Method, device: torch.device, dtype: torch.dtype) -> None:
    method.views.to(device)
    method.objective.to(device)
    method.objective.dtype = dtype
    to_channels_last(method.objective)
    if device.type == "cpu":
        avoid_onednn_faults(method.objective, dtype)


def synchronise_batch_norm(model: nn.Module) -> None:
    """torch's own conversion drops the activation that timm fuses into some norms, and both drop a layer's tap."""
    taps = {name: module._forward_hooks for name, module in model.named_modules()}
    convert_sync_batchnorm(model)
    for name, module in model.named_modules():
        module._forward_hooks = taps.get(name, module._forward_hooks)


def avoid_onednn_faults(model: nn.Module, dtype: torch.dtype) -> None:
    """Two kinds of strided convolution get wrong gradients on a CPU. Each is computed in another, equal way."""
    for conv in model.modules():
        if not isinstance(conv, nn.Conv2d) or max(conv.stride) == 1:
            continue
        if conv.kernel_size == (1, 1) and conv.padding in ((0, 0), "valid") and conv.in_channels < 16 * conv.groups:
            conv.register_forward_pre_hook(partial(_subsample, conv.stride))
            conv.stride = (1, 1)
        elif dtype != torch.float32:
            conv.forward = partial(_convolve_safely, conv)  # type: ignore[method-assign]


def _subsample(stride: tuple[int, ...], conv: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """With fewer channels than a vector holds, a strided 1x1 kernel writes past its buffer (oneDNN issue 6035)."""
    return inputs[0][..., :: stride[0], :: stride[1]]


def _convolve_safely(conv: nn.Conv2d, x: Tensor) -> Tensor:
    """In bf16, oneDNN gives garbage as the weight's gradient when the input is smaller than the stride."""
    if min(x.shape[-2:]) >= max(conv.stride):
        return type(conv).forward(conv, x)
    with torch.autocast("cpu", enabled=False):
        return type(conv).forward(conv, x.float()).to(x.dtype)
