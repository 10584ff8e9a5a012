"""Find out what the machine offers, and use all of it."""

import ctypes
import os
import platform

import joblib
import torch
from torch import nn

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def cores_per_process() -> int:
    """The cores that affinity and container limits allow, shared among this machine's training processes."""
    return max(joblib.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)


def use_cores(threads: int | None) -> int:
    """`accelerate launch` sets OMP_NUM_THREADS=1, so the number of threads is always set here."""
    torch.set_num_threads(threads or cores_per_process())
    _keep_freed_memory()
    return torch.get_num_threads()


def cpu_has_bf16() -> bool:
    """Whether bf16 runs natively. oneDNN alone also says yes where it would emulate it."""
    if not torch.backends.mkldnn.is_available() or not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return False
    return torch.cpu._is_avx512_bf16_supported() or platform.machine() in ("aarch64", "arm64")


def to_channels_last(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.to(memory_format=torch.channels_last)


def _keep_freed_memory() -> None:
    """glibc hands large freed blocks back to the kernel, and each step then pays to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL("libc.so.6")
        for threshold in (32 << 20, 1 << 30):  # An older glibc refuses more than the first.
            libc.mallopt(_M_MMAP_THRESHOLD, threshold)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
