"""The CPU's cores and memory."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import joblib
import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def cores_per_process() -> int:
    """The cores that affinity and container limits allow, shared among this machine's training processes."""
    return max(joblib.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)


@contextmanager
def using_cores(threads: int | None = None) -> Iterator[None]:
    """`accelerate launch` sets OMP_NUM_THREADS=1, so the number of threads is set here, and then given back."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads or cores_per_process())
    try:
        yield
    finally:
        torch.set_num_threads(before)


def keep_freed_memory() -> None:
    """glibc hands large freed blocks back to the kernel, and each step then pays to fault them in again.

    This cannot be undone, so it is only for a process that is ssltk's own.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL("libc.so.6")
        for threshold in (32 << 20, 1 << 30):  # An older glibc refuses more than the first.
            libc.mallopt(_M_MMAP_THRESHOLD, threshold)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
