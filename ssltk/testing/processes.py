"""Run a function in two real processes that talk over loopback."""

import io
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist

PATIENCE_SECONDS = 120


def can_fork() -> bool:
    """Forking spares the imports, but it is not safe beside a GPU, or on macOS and Windows.

    Nor is it beside autograd's threads, which start without a GPU if tracing came before the first backward pass.
    """
    if sys.platform != "linux" or torch.cuda.is_available():
        return False
    return not any(thread.startswith("pt_autograd") for thread in _thread_names())


def _thread_names() -> Iterator[str]:
    for file in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # It has just ended.
            yield file.read_text()


def in_two_processes(function: Callable[[], Any]) -> list[Any]:
    """Each one's result, which must be tensors and plain values. A failure is raised with that process's traceback."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        processes = _forked(function, folder) if can_fork() else _spawned(function, folder)
        try:
            _wait(processes, folder)
        finally:
            for process in processes:
                process.kill()
                if isinstance(process, subprocess.Popen):
                    process.wait()
                else:
                    process.join()
        return [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in range(2)]


def _forked(function: Callable[[], Any], folder: Path) -> list[Any]:
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=_join, args=(rank, function, folder)) for rank in range(2)]
    for process in processes:
        process.start()
    return processes


def _spawned(function: Callable[[], Any], folder: Path) -> list[Any]:
    """Not by multiprocessing, which would run the user's script again in each process."""
    stream = io.BytesIO()
    _Pickler(stream).dump(function)
    (folder / "function.pickle").write_bytes(stream.getvalue())
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    program = f"from {__name__} import _main; _main()"
    return [subprocess.Popen([sys.executable, "-c", program, str(rank), folder], env=environment) for rank in range(2)]


def _wait(processes: list[Any], folder: Path) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        codes = [x.poll() if isinstance(x, subprocess.Popen) else x.exitcode for x in processes]
        if codes == [0, 0]:
            return
        if any(codes):
            failures = sorted(folder.glob("*.failed"), key=lambda file: file.stat().st_mtime_ns)
            raise RuntimeError(failures[0].read_text("utf-8") if failures else f"the processes ended with {codes}.")
        time.sleep(0.01)
    raise AssertionError("two processes wait for each other for ever: each must call gather equally often.")


class _Pickler(cloudpickle.Pickler):
    """Sends the code itself where a new process could not import it, as that of a plugin file or a test."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType) and not _can_be_imported(value.__module__):
            cloudpickle.register_pickle_by_value(sys.modules[value.__module__])
        return super().reducer_override(value)


@cache
def _can_be_imported(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    if file is None:
        return True
    for finder in sys.meta_path:
        if spec := finder.find_spec(module.partition(".")[0], None):
            return any(Path(file).is_relative_to(x) for x in spec.submodule_search_locations or [spec.origin or file])
    return False


def _main() -> None:
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    _join(rank, lambda: pickle.loads((folder / "function.pickle").read_bytes())(), folder)


def _join(rank: int, function: Callable[[], Any], folder: Path) -> None:
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", ACCELERATE_USE_CPU="true")
    if os.name == "posix":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    store = dist.FileStore(str(folder / "rendezvous"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=PATIENCE_SECONDS))
    try:
        torch.save(function(), folder / f"{rank}.pt")
    except BaseException:
        (folder / f"{rank}.failed").write_text(traceback.format_exc(), "utf-8")
        sys.exit(1)
    dist.destroy_process_group()
