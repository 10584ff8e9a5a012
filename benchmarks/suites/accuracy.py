"""Time to accuracy: the kNN top-1 that each tuned peer's BYOL has after a fixed time, and what cifar10/fast takes."""

import json
import shutil
import sys
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

from contestants.job import Job
from measuring import on_own_cores, run
from ssltk import files
from ssltk.runs import read_metrics
from suites.inputs import Labelled, digest
from suites.setting import Section, Setting
from suites.starting import start

# The best of the settings tried for so short a run, on the same split of the training set as cifar10/fast's.
PEER = Job(batch_size=64, lr=0.25, momentum=0.95, min_scale=0.3, log_every=10)
CONTROL = "lightly, tuned, SimCLR"
"""It has cifar10/fast's loss, and so shows how much of the gain the loss alone gives."""


def measure(setting: Setting) -> Iterator[Section]:
    for images in setting.inputs.labelled:
        yield _race(setting, images)


def _race(setting: Setting, images: Labelled) -> Section:
    """Both peers run on the first seed, and the better one on the others too."""
    arrays = setting.inputs.arrays(images.train)
    job = replace(PEER, device=setting.device, precision=setting.precision, shards=images.train, arrays=arrays)
    job = replace(job, recipe="cifar10/fast", seconds=60 * setting.minutes)
    if setting.smoke:
        job = replace(job, steps=2, batch_size=4, log_every=1)
    results: dict[str, list[dict]] = {}

    def enter(entries: list[tuple[str, int]]) -> None:
        def compete(entry: tuple[str, int], cores: list[int]) -> dict:
            name, seed = entry
            own = replace(job, contrastive=True) if name == CONTROL else job
            return _compete(name, replace(own, seed=seed), images, cores, setting)

        for (name, _), result in zip(entries, on_own_cores(compete, entries, setting.jobs), strict=True):
            results.setdefault(name, []).append(result)

    peers = [f"{peer}, tuned" for peer in setting.peers]
    enter([(name, 0) for name in peers])
    better = max(peers, key=lambda name: results[name][0]["top1"])
    others = [(better, seed) for seed in range(1, setting.peer_seeds)] + [(CONTROL, 0)] * setting.control
    enter(others + [("ssltk", seed) for seed in range(setting.seeds)])

    rows = {}
    for name, seeds in results.items():
        scores, seconds = [100 * x["top1"] for x in seeds], fmean(x["seconds"] for x in seeds)
        rows[name] = {"seconds": seconds, "kNN": fmean(scores), "lowest": min(scores), "highest": max(scores)}
        rows[name] |= {"seeds": len(seeds), "images seen": fmean(x["images"] for x in seeds)}
    goal = max(rows[name]["kNN"] for name in peers)
    reached = sum(100 * x["top1"] >= goal for x in results["ssltk"])
    note = (
        f"{reached} of ssltk's {setting.seeds} seeds end at or above the better peer's BYOL, a mean of {goal:.1f}, "
        f"in {rows['ssltk']['seconds'] / rows[better]['seconds']:.2f} of its time."
    )
    title = f"Time to accuracy on {images.name}, {setting.precision}, {results['ssltk'][0]['cores']} core(s) each"
    return Section(title, rows, (note,), results)


def _compete(name: str, job: Job, images: Labelled, cores: list[int], setting: Setting) -> dict:
    """A finished entry is not run again. One that was cut short starts afresh, since its clock is lost."""
    conditions = digest(images, job.device, job.seconds, job.steps, len(cores))
    folder = setting.output / "accuracy" / f"{images.name}-{conditions}" / f"{name.replace(', ', '-')}-{job.seed}"
    outcome = folder / "outcome.json"
    if not outcome.exists():
        shutil.rmtree(folder, ignore_errors=True)
        overrides = ["train.steps=2", "train.batch_size=4"] * setting.smoke
        cost = start(name, replace(job, output=str(folder)), cores, overrides)
        judge = [sys.executable, "-m", "contestants.judge", folder, images.train, images.test, job.device]
        run([*judge, setting.amount(10_000, 50_000, 30)], cores)
        batch_size = (
            json.loads((folder / "results.json").read_text())["run"]["batch_size"]
            if name == "ssltk"
            else job.batch_size
        )
        result = {"seconds": cost.seconds, "top1": float((folder / "top1").read_text()), "cores": len(cores)}
        files.write_json(outcome, result | {"images": read_metrics(folder / "metrics.jsonl")[-1]["step"] * batch_size})
    return json.loads(outcome.read_text())
