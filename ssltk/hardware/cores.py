"""The CPU's cores and memory."""

import ctypes
import math
import multiprocessing
import os
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import NamedTuple

import joblib
import psutil
import torch

from ssltk import console

SECONDS_BETWEEN_READINGS = 0.5
NEGLIGIBLE_LOAD = 0.35
"""In cores. A busy program gets half a core or more, even while it competes with one of torch's threads."""
_LAUNCHERS_VARIABLES = ("ACCELERATE_DYNAMO_BACKEND", "ACCELERATE_MIXED_PRECISION", "TORCHELASTIC_RUN_ID")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def cores_per_process() -> int:
    """The cores that affinity and container limits allow, shared among this machine's training processes."""
    return max(joblib.cpu_count() // _local_processes(), 1)


@contextmanager
def using_cores(threads: int | None = None) -> Iterator[None]:
    """Give torch `threads`, or else OMP_NUM_THREADS, or else the cores that `share_cores` finds free. Then undo it."""
    before, fixed = torch.get_num_threads(), threads or _threads_in_environment()
    torch.set_num_threads(fixed or cores_per_process())
    token = _sharing.set(None if torch.get_num_threads() == (fixed or 1) else _Sharing(torch.get_num_threads()))
    try:
        yield
    finally:
        _sharing.reset(token)
        torch.set_num_threads(before)


def share_cores() -> None:
    """Call it between the batches of a long loop under `using_cores`, to leave out the cores that others keep busy.

    Torch's threads wait for each other at every kernel, so one that has to queue for its core holds up all of them.
    Only the thread that computes can change their number.
    """
    if sharing := _sharing.get():
        sharing.adjust()


class Usage(NamedTuple):
    """Running totals, in seconds."""

    clock: float
    own: float
    """Of this process and its loader's workers."""
    unused: float
    """Of the cores that this process may run on."""


def read_usage() -> Usage:
    own, cores = time.process_time(), psutil.cpu_times(percpu=True)
    for worker in multiprocessing.active_children():
        with suppress(psutil.Error):
            own += sum(psutil.Process(worker.pid).cpu_times()[:2])
    if hasattr(os, "sched_getaffinity") and max(allowed := os.sched_getaffinity(0)) < len(cores):
        cores = [cores[index] for index in allowed]
    # What a hypervisor steals is no other program's here, and fewer threads would not win it back.
    unused = sum(core.idle + getattr(core, "iowait", 0) + getattr(core, "steal", 0) for core in cores)
    return Usage(time.monotonic(), own, unused)


class _Sharing:
    def __init__(self, most: int) -> None:
        self.most, self.free, self.usage, self.said = most, most, read_usage(), False

    def adjust(self) -> None:
        """It takes two readings in a row to change the threads, so that a short burst changes no run's rounding."""
        if time.monotonic() < self.usage.clock + SECONDS_BETWEEN_READINGS:
            return
        before, now = self.usage, read_usage()
        cores = (now.own - before.own + (now.unused - before.unused) / _local_processes()) / (now.clock - before.clock)
        free = min(max(math.floor(cores + NEGLIGIBLE_LOAD), 1), self.most)
        _, threads, _ = sorted([self.free, free, torch.get_num_threads()])
        self.usage, self.free = now, free
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
            if not self.said:
                console.say("note", f"other programs are busy, so for now this uses {threads} of {self.most} cores")
            self.said = True


_sharing: ContextVar[_Sharing | None] = ContextVar("sharing", default=None)


def _local_processes() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _threads_in_environment() -> int | None:
    """`accelerate launch` and torchrun set OMP_NUM_THREADS=1 when the user has asked for nothing."""
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    threads = int(outermost) if outermost.isdecimal() else 0
    launched = any(name in os.environ for name in _LAUNCHERS_VARIABLES)
    return None if threads == 0 or (threads == 1 and launched) else threads


def keep_freed_memory() -> None:
    """glibc hands large freed blocks back to the kernel, and each step then pays to fault them in again.

    This cannot be undone, so it is only for a process that is ssltk's own.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL("libc.so.6")
        for threshold in (32 << 20, 1 << 30):  # An older glibc refuses more than the first.
            libc.mallopt(_M_MMAP_THRESHOLD, threshold)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
