"""Timing and memory, shared by the benchmarks."""

import json
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import NamedTuple

import joblib


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int


def machine() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    versions = ", ".join(f"{package} {metadata.version(package)}" for package in ("ssltk", "torch", "timm"))
    return f"{name[1] if name else platform.processor()}, {joblib.cpu_count()} cores; {versions}"


def run(command: Sequence[object]) -> Cost:
    """A command's wall time, and the peak resident memory of its largest process (Linux)."""
    started = time.perf_counter()
    process = subprocess.Popen([str(part) for part in command], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"failed: {' '.join(map(str, command))}")
    return Cost(time.perf_counter() - started, usage.ru_maxrss * 1024)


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
    threads = max(joblib.cpu_count() // jobs, 1)

    def train(folder: Path) -> dict:
        run([sys.executable, "-m", "ssltk.run", *runs[folder], f"train.threads={threads}", f"output={folder}"])
        return json.loads((folder / "results.json").read_text())

    with ThreadPoolExecutor(jobs) as pool:
        return dict(zip(runs, pool.map(train, runs), strict=True))


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(["| " + " | ".join(map(str, line)) + " |" for line in lines] + ["", machine()])
