"""Start a contestant on a job, in a process of its own, and read what it logged."""

import json
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median

from contestants.job import Job
from measuring import Cost, run
from ssltk.runs import read_metrics

PEERS = {"lightly": "with_lightly", "stable-pretraining": "with_stable_pretraining"}
TUNED = [f"{peer}, tuned" for peer in PEERS]
DOCUMENTED = [f"{peer}, as documented" for peer in PEERS]
EVERYBODY = ["ssltk", *sorted(DOCUMENTED + TUNED)]
UNLAUNCHED = "ssltk, without the launcher"
VARIANTS = {"ssltk, compiled": ["train.compile=true"], "ssltk, plain steps": ["train.replay=false"]}
MODULES = {**PEERS, "ssltk": "with_ssltk", "bare model": "bare"}
# Nobody's evaluation is on the clock, and a run cannot go without one.
NO_EVALUATION = ("data.val=false", "evaluators.linear=false", "evaluation.max_images=16", "evaluation.report=false")


def contestants(peers: Sequence[str]) -> list[str]:
    return [name for name in EVERYBODY if name.partition(",")[0] in ("ssltk", *peers)]


def start(
    name: str,
    job: Job,
    cores: Sequence[int] = (),
    overrides: Sequence[str] | None = None,
    stop_after: float | None = None,
) -> Cost:
    """ssltk trains through the launcher. It takes `overrides`, if given, in place of the job's settings."""
    documented = name in DOCUMENTED
    job = replace(job, tuned=not documented, precision="fp32" if documented else job.precision, launched=time.time())
    if name.startswith("ssltk") and job.task == "train":
        launcher = ["-m", "accelerate.commands.launch", "--num_processes=1"]
        command = [sys.executable, *([] if name == UNLAUNCHED else launcher), "-m", "ssltk.run"]
        command += [job.recipe, f"data.train={job.shards}", f"output={job.output}", f"train.seed={job.seed}"]
        command += [*NO_EVALUATION, *(_as_overrides(job) if overrides is None else overrides), *VARIANTS.get(name, ())]
    else:
        Path(job.output).mkdir(parents=True)
        command = [sys.executable, "-m", f"contestants.{MODULES[name.partition(',')[0]]}", json.dumps(asdict(job))]
    return run(command, cores, Path(job.output, "metrics.jsonl"), stop_after)


def take_turns(
    jobs: Mapping[str, Job], rounds: int, cores: Sequence[int] = ()
) -> tuple[dict[str, dict[str, float]], dict[str, list]]:
    """The medians over the rounds, and each reading. A process's first log line is its warm-up, and is left out."""
    readings: dict[str, list] = {name: [] for name in jobs}
    for number in range(rounds):
        for name in reversed(jobs) if number % 2 else jobs:
            with tempfile.TemporaryDirectory() as folder:
                cost = start(name, replace(jobs[name], output=f"{folder}/run"), cores)
                lines = read_metrics(Path(folder, "run", "metrics.jsonl"))
            reading = {"images/s": median(line["images_per_second"] for line in lines[1:])}
            reading |= {"seconds to first step": cost.seconds_to_file, "peak GB": cost.peak_bytes / 1e9}
            readings[name].append(reading)
    rows = {name: {key: median(x[key] for x in some) for key in some[0]} for name, some in readings.items()}
    for name, row in rows.items():
        rows[name] = {"images/s": row["images/s"], "ssltk's ratio": rows["ssltk"]["images/s"] / row["images/s"], **row}
    return rows, readings


def _as_overrides(job: Job) -> list[str]:
    overrides = [f"encoder.model={job.model}", *(f"encoder.args.{key}={x}" for key, x in job.model_args.items())]
    overrides += [f"train.{key}={getattr(job, key)}" for key in ("steps", "batch_size", "precision", "log_every")]
    overrides += ["head.hidden_dim=1024", "optimizer.name=momentum", f"optimizer.lr={job.lr}"]
    if not job.arrays:
        overrides.append("data.cache=false")
    return overrides
