"""Ways round faults in other libraries. Each says what would retire it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import torch
from accelerate.state import AcceleratorState, GradientState, PartialState
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn


def synchronise_batch_norm(model: nn.Module) -> None:
    """torch's own conversion drops the activation that timm fuses into some norms, and both drop a layer's tap.

    Until timm's `convert_sync_batchnorm` keeps a module's hooks.
    """
    taps = {name: module._forward_hooks for name, module in model.named_modules()}
    convert_sync_batchnorm(model)
    for name, module in model.named_modules():
        module._forward_hooks = taps.get(name, module._forward_hooks)


def broadcast_only_saved_buffers(model: nn.Module) -> None:
    """DDP sends every buffer at every step, a teacher's table of targets too. Until leaving some out is public."""
    modules = model.named_modules()
    unsaved = [f"{path}.{name}" for path, module in modules for name in module._non_persistent_buffers_set]
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, unsaved)


def avoid_onednn_faults(model: nn.Module, dtype: torch.dtype) -> None:
    """Two kinds of strided convolution get wrong gradients on a CPU. Each is computed in another, equal way.

    Until torch ships a oneDNN that mends its issue 6035, and the bf16 gradient of a map smaller than the stride.
    """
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


def avoid_fused_attention(model: nn.Module) -> None:
    """On a CPU in bf16 its backward pass is three to six times slower than timm's plain attention. Until it is not."""
    module: Any
    for module in model.modules():
        if hasattr(module, "fused_attn") and any(parameter.requires_grad for parameter in module.parameters()):
            module.fused_attn = False


@contextmanager
def orthogonalising_in_fp32() -> Iterator[None]:
    """timm's Muon always runs in bf16, which is many times slower on a device that lacks it. Until it takes a dtype."""
    muon: Any = import_module("timm.optim.muon")
    usual = muon.zeropower_via_newtonschulz
    muon.zeropower_via_newtonschulz = partial(usual, dtype=torch.float32)
    try:
        yield
    finally:
        muon.zeropower_via_newtonschulz = usual


@contextmanager
def watching_timm_load(
    before: Callable[[nn.Module, dict[str, Any]], None], after: Callable[[nn.Module, Any], None]
) -> Iterator[None]:
    """timm only logs that it has resampled weights or, once it drops a classifier, passed some over. Until it raises.

    `before` gets the weights that are about to be converted, and `after` the keys that did not match.
    """
    builder: Any = import_module("timm.models._builder")
    usual = builder.load_pretrained

    def load(model: nn.Module, *args: Any, filter_fn: Any = None, **options: Any) -> None:
        def convert(weights: dict[str, Any], *more: Any) -> Any:
            before(model, weights)
            return filter_fn(weights, *more)

        with model.register_load_state_dict_post_hook(after):
            usual(model, *args, filter_fn=filter_fn and convert, **options)

    builder.load_pretrained = load
    try:
        yield
    finally:
        builder.load_pretrained = usual


def start_momentum_at_zero(optimizer: torch.optim.SGD) -> None:
    """Fused SGD leaves its momentum uninitialised when fp16's scaler skips the first step. Until it zeroes it."""
    for group in optimizer.param_groups:
        if group["fused"] and group["momentum"]:
            for parameter in group["params"]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def leave_failed_capture() -> None:
    """A failed capture leaves its stream current, and the generator unable to draw. Until pytorch issue 171263."""
    torch.cuda.set_stream(torch.cuda.default_stream())
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    generator.graphsafe_set_state(generator.clone_state())


@contextmanager
def own_accelerate_state() -> Iterator[None]:
    """Accelerate's state is global, and fixes the precision for a process. Until it can be set aside in public."""
    states = [cls._shared_state for cls in (PartialState, AcceleratorState, GradientState)]
    callers = [dict(state) for state in states]
    for state in states:
        state.clear()
    try:
        yield
    finally:
        for state, before in zip(states, callers, strict=True):
            state.clear()
            state.update(before)
