"""Run a function in two real processes that talk over loopback."""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing

PATIENCE_SECONDS = 120


def in_two_processes(function: Callable[[], Any]) -> list[Any]:
    """Each one's result, which must be tensors and plain values. A failure is raised with that process's traceback."""
    # Forking spares the imports and allows classes that cannot be pickled, but it is not safe beside a GPU.
    method = "fork" if sys.platform == "linux" and not torch.cuda.is_available() else "spawn"
    with tempfile.TemporaryDirectory() as folder:
        group = torch.multiprocessing.start_processes(_join, (function, folder), 2, join=False, start_method=method)
        assert group is not None
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not group.join(1):
            if time.monotonic() > deadline:
                for process in group.processes:
                    process.kill()
                raise AssertionError("two processes wait for each other for ever: each must call gather equally often.")
        return [torch.load(Path(folder) / f"{rank}.pt", weights_only=True) for rank in range(2)]


def _join(rank: int, function: Callable[[], Any], folder: str) -> None:
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", ACCELERATE_USE_CPU="true")
    if os.name == "posix":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    store = dist.FileStore(f"{folder}/rendezvous", 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=PATIENCE_SECONDS))
    torch.save(function(), Path(folder) / f"{rank}.pt")
    dist.destroy_process_group()
