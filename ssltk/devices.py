"""What code inside a step may do with a tensor, which depends on where it is."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_as_on_a_gpu = False


def may_read(tensor: Tensor) -> bool:
    """Whether Python may look at its values. On a GPU that would wait, and a recording would keep the first answer."""
    return tensor.is_cpu and not _as_on_a_gpu and not torch.compiler.is_compiling()


@contextmanager
def as_on_a_gpu() -> Iterator[None]:
    """Take a GPU's paths on a CPU, so that they can be checked there."""
    global _as_on_a_gpu
    before, _as_on_a_gpu = _as_on_a_gpu, True
    try:
        yield
    finally:
        _as_on_a_gpu = before


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Without waiting, where that is safe: Apple's GPUs may read the source after it has been freed."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Compute in a run's precision. For float32 that turns autocast off."""
    mixed = dtype != torch.float32
    return torch.autocast(device.type, dtype if mixed else None, enabled=mixed)
