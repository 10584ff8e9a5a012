"""Timing and memory, shared by the benchmarks."""

import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from queue import SimpleQueue
from statistics import median
from typing import NamedTuple, TypeVar

import joblib
import psutil

SSLTK = (sys.executable, "-c", "from ssltk.cli import main; main()")
Item, Result = TypeVar("Item"), TypeVar("Result")
# Linux counts the memory of a process's parent in its peak, so a small process stands between.
_STARTER = """
import json, os, sys
_, peak, cores, *command = sys.argv
os.sched_setaffinity(0, json.loads(cores))
_, status, usage = os.wait4(os.posix_spawnp(command[0], command, os.environ), 0)
with open(peak, "w") as file:
    print(usage.ru_maxrss, file=file)
sys.exit(status != 0)
"""


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int
    seconds_to_file: float | None = None


def processor() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{name[1] if name else platform.processor()}, {joblib.cpu_count()} cores"


def run(
    command: Sequence[object], cores: Sequence[int] = (), watch: Path | None = None, stop_after: float | None = None
) -> Cost:
    """A command's wall time, the peak resident memory of its largest process, and when `watch` got content (Linux).

    `stop_after` is for a launcher. After that many seconds, and not before `watch` has content, what it launched gets
    SIGTERM. The time runs on until the launcher ends.
    """
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("wb") as log:
        peak, started, written = Path(folder, "peak"), time.perf_counter(), None
        arguments = [peak, json.dumps(list(cores or os.sched_getaffinity(0))), *command]
        process = subprocess.Popen([sys.executable, "-Sc", _STARTER, *map(str, arguments)], stdout=log, stderr=log)
        while watch and written is None and process.poll() is None:
            time.sleep(0.02)
            written = time.perf_counter() - started if watch.exists() and watch.stat().st_size else None
        try:
            failed = process.wait(stop_after and max(started + stop_after - time.perf_counter(), 0))
        except subprocess.TimeoutExpired:
            for launcher in psutil.Process(process.pid).children():
                for launched in launcher.children():
                    launched.terminate()
            process.wait()
            failed = False
        if failed:
            last_words = Path(log.name).read_text(errors="replace")[-4000:]
            raise SystemExit(f"{last_words}\nfailed: {' '.join(map(str, command))}")
        return Cost(time.perf_counter() - started, int(peak.read_text()) * 1024, written)


def on_own_cores(work: Callable[[Item, list[int]], Result], items: Iterable[Item], jobs: int) -> list[Result]:
    """`jobs` at a time, each with an equal share of the cores to itself."""
    cores, free = sorted(os.sched_getaffinity(0)), SimpleQueue()
    if not (each := len(cores) // jobs):
        raise SystemExit(f"{jobs} jobs need as many cores, and there are {len(cores)}.")
    for job in range(jobs):
        free.put(cores[job * each : (job + 1) * each])

    def take_turn(item: Item) -> Result:
        own = free.get()
        try:
            return work(item, own)
        finally:
            free.put(own)

    with ThreadPoolExecutor(jobs) as pool:
        return list(pool.map(take_turn, items))


def alternate(jobs: Mapping[str, Callable[[], object]], rounds: int, warm_up: int = 1) -> dict[str, float]:
    """Each job's median seconds. They take turns, so that a drift in the machine's speed touches all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(warm_up + rounds):
        for name, job in jobs.items():
            started = time.perf_counter()
            job()
            seconds[name].append(time.perf_counter() - started)
    return {name: median(values[warm_up:]) for name, values in seconds.items()}


def train_all(runs: Mapping[Path, Sequence[str]], jobs: int) -> dict[Path, dict]:
    """Each folder's results, from a recipe and its overrides. What is finished already is not trained again."""

    def train(folder: Path, cores: list[int]) -> dict:
        run([sys.executable, "-m", "ssltk.run", *runs[folder], f"output={folder}"], cores)
        return json.loads((folder / "results.json").read_text())

    return dict(zip(runs, on_own_cores(train, runs, jobs), strict=True))


def markdown(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in [header, ["---"] * len(header), *rows])


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    versions = ", ".join(f"{package} {metadata.version(package)}" for package in ("ssltk", "torch", "timm"))
    return f"{markdown(header, rows)}\n\n{processor()}; {versions}"


def use_cores(threads: int | None = None) -> None:
    """Set this process up as the `ssltk` command sets up its own."""
    import torch

    from ssltk.hardware.cores import cores_per_process, keep_freed_memory

    torch.set_num_threads(threads or cores_per_process())
    keep_freed_memory()
