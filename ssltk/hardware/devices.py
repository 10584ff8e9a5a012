"""Choosing a device, and what code may do with a tensor, which depends on where it is."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import torch
from torch import Tensor, nn

from ssltk.errors import OptionError

Result = TypeVar("Result")


def choose_device(asked: str = "auto") -> torch.device:
    """What `train.device` stands for. "auto" is the accelerator, unless there is none or the launcher got --cpu."""
    best = torch.accelerator.current_accelerator(check_available=True)
    if asked == "auto":
        forbidden = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
        return best if best and not forbidden else torch.device("cpu")
    count = torch.accelerator.device_count() if best else 0
    present = ["cpu", *([best.type, *(f"{best.type}:{index}" for index in range(count))] if best else [])]
    if asked not in present:
        raise OptionError("train.device", f"this machine has no '{asked}'. It has {', '.join(present)}.")
    return torch.device(asked)


def may_read(tensor: Tensor) -> bool:
    """Whether Python may look at its values. On a GPU that would wait, and a recording would keep the first answer."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Without waiting, where that is safe: Apple's GPUs may read the source after it has been freed."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def within_memory(work: Callable[[int], Result], size: int) -> tuple[Result, int]:
    """`work(size)`, with the size halved for as long as the device's memory runs out. Also gives the size that did."""
    while size > 1:
        with suppress(torch.OutOfMemoryError):
            return work(size), size
        size //= 2
    return work(1), 1


def to_channels_last(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.to(memory_format=torch.channels_last)
