"""For inference: BatchNorm is folded into the convolution before it, and linear layers use oneDNN."""

import copy
import platform
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from ssltk.contracts.encoder import Encoder


@torch.no_grad()
def folded(encoder: Encoder, like: Tensor) -> Encoder:
    """A faster copy for images shaped `like` these, or the encoder itself if any layer of the copy would differ."""
    fast = copy.deepcopy(encoder)
    pixels = torch.rand(1, *like.shape[1:], generator=torch.Generator().manual_seed(0)).to(like.device)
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
    if like.is_cpu and torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64"):
        for layer in fast.modules():
            if type(layer) is nn.Linear:
                layer.forward = partial(_linear_by_onednn, layer)  # type: ignore[method-assign]
    same = all((x - expected[name]).norm() <= 1e-4 * expected[name].norm() for name, x in fast(pixels).items())
    return fast if same else encoder


def _fold(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
    if norm.running_mean is not None and norm.running_var is not None:
        statistics = norm.running_mean, norm.running_var, norm.eps
        conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics, norm.weight, norm.bias)
        norm.forward = nn.Identity().forward  # type: ignore[method-assign]  # The module stays, and so does its tap.


def _linear_by_onednn(layer: nn.Linear, x: Tensor) -> Tensor:
    """torch gives float32 to MKL, which runs at half of oneDNN's speed on AMD's processors."""
    if x.dtype != torch.float32 or torch.is_grad_enabled():
        return nn.Linear.forward(layer, x)
    return torch.ops.mkldnn._linear_pointwise(x, layer.weight, layer.bias, "none", [], "")
