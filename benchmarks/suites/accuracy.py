"""Time to accuracy: the kNN top-1 that each tuned peer's BYOL has after a fixed time, and what cifar10/fast takes."""

import json
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from contestants.job import Job
from measuring import on_own_cores, run
from ssltk import files
from ssltk.runs import RunFolder, read_metrics
from ssltk.training.checkpoints import Checkpoints
from suites.inputs import Labelled, digest
from suites.setting import Section, Setting
from suites.starting import start

# The best of the settings tried for so short a run, on the same split of the training set as cifar10/fast's.
PEER = Job(batch_size=64, lr=0.25, momentum=0.95, min_scale=0.3, log_every=10)
CONTROL = "lightly, tuned, SimCLR"
"""It has cifar10/fast's loss, and so shows how much of the gain the loss alone gives."""
WHOLE = "ssltk, to its end"
SITTING = 0.16
"""Of the peers' time. Each sitting's start-up is on ssltk's clock. It is given up at twice the peers' time."""


def measure(setting: Setting) -> Iterator[Section]:
    for images in setting.inputs.labelled:
        yield _race(setting, images)


def _race(setting: Setting, images: Labelled) -> Section:
    """Both peers run on the first seed, and the better one on the others too. Its mean is ssltk's goal."""
    arrays = setting.inputs.arrays(images.train)
    job = replace(PEER, device=setting.device, precision=setting.precision, shards=images.train, arrays=arrays)
    job = replace(job, recipe="cifar10/fast", seconds=60 * setting.minutes)
    if setting.smoke:
        job = replace(job, steps=2, batch_size=4, log_every=1)
    results: dict[str, list[dict]] = {}

    def enter(entries: list[tuple[str, int]], goal: float | None = None) -> None:
        def compete(entry: tuple[str, int], cores: list[int]) -> dict:
            name, seed = entry
            own = replace(job, contrastive=True) if name == CONTROL else job
            return _Entry(name, replace(own, seed=seed), images, cores, setting, goal).outcome()

        for (name, _), result in zip(entries, on_own_cores(compete, entries, setting.jobs), strict=True):
            results.setdefault(name, []).append(result)

    peers, seeds = [f"{peer}, tuned" for peer in setting.peers], range(setting.seeds)
    enter([(name, 0) for name in peers])
    better = max(peers, key=lambda name: results[name][0]["top1"])
    controls = [(CONTROL, 0), *((WHOLE, seed) for seed in seeds)] * setting.control
    enter([(better, seed) for seed in range(1, setting.peer_seeds)] + controls)
    goal = max(fmean(x["top1"] for x in results[name]) for name in peers)
    enter([("ssltk", seed) for seed in seeds], goal)

    rows = {}
    for name, runs in results.items():
        scores, seconds = [100 * x["top1"] for x in runs], fmean(x["seconds"] for x in runs)
        rows[name] = {"seconds": seconds, "kNN": fmean(scores), "lowest": min(scores), "highest": max(scores)}
        rows[name] |= {"seeds": len(runs), "images seen": fmean(x["images"] for x in runs)}
    note = (
        f"{sum(x['top1'] >= goal for x in results['ssltk'])} of ssltk's {setting.seeds} seeds reach the better peer's "
        f"BYOL, a mean of {100 * goal:.1f}, in {rows['ssltk']['seconds'] / rows[better]['seconds']:.2f} of its time. "
        f"The untrained encoder has {100 * results['ssltk'][0]['untrained']:.1f}."
    )
    title = f"Time to accuracy on {images.name}, {setting.precision}, {results['ssltk'][0]['cores']} core(s) each"
    return Section(title, rows, (note,), results)


@dataclass
class _Entry:
    name: str
    job: Job
    images: Labelled
    cores: list[int]
    setting: Setting
    goal: float | None
    """With one, ssltk is stopped and scored after each sitting, and resumed until it has this score."""

    @property
    def folder(self) -> RunFolder:
        job, images = self.job, self.images
        conditions = digest(images, job.device, job.seconds, job.steps, len(self.cores))
        name = f"{self.name.replace(', ', '-')}-{job.seed}" + (f"-to-{self.goal:.4f}" if self.goal is not None else "")
        return RunFolder(self.setting.output / "accuracy" / f"{images.name}-{conditions}" / name)

    def outcome(self) -> dict:
        """A finished entry is not run again. One that was cut short starts afresh, since its clock is lost."""
        file = self.folder.path / "outcome.json"
        if not file.exists():
            shutil.rmtree(self.folder.path, ignore_errors=True)
            sittings = [self._sit()]
            while sittings[-1]["top1"] < (self.goal or 0) and not self.folder.finished and len(sittings) * SITTING < 2:
                sittings.append(self._sit())
            result = {**sittings[-1], "seconds": sum(x["seconds"] for x in sittings), "cores": len(self.cores)}
            if self.goal is not None and self.job.seed == 0:
                result["untrained"] = self._score(self.folder.start)
            files.write_json(file, result | {"sittings": sittings})
        return json.loads(file.read_text())

    def _sit(self) -> dict:
        job, run_folder = replace(self.job, output=str(self.folder.path)), self.folder
        ours = self.name in ("ssltk", WHOLE)
        overrides = ["train.steps=2", "train.batch_size=4"] * self.setting.smoke
        stop_after = None if self.goal is None else SITTING * job.seconds
        cost = start("ssltk" if ours else self.name, job, self.cores, overrides, stop_after)
        weights, steps = run_folder.encoder, read_metrics(run_folder.metrics)[-1]["step"]
        if self.goal is not None and not run_folder.finished:
            checkpoints = Checkpoints(run_folder.checkpoints, None)
            weights, steps = checkpoints.latest(), checkpoints.counters().get("step")
            if weights is None:
                raise SystemExit(f"{run_folder} was stopped before it could save. Raise --minutes.")
        batch_size = run_folder.stored().table["train"]["batch_size"] if ours else job.batch_size
        return {"seconds": cost.seconds, "top1": self._score(weights), "images": steps * batch_size}

    def _score(self, weights: Path) -> float:
        images, file = self.images, self.folder.path / "top1"
        judge = [sys.executable, "-m", "contestants.judge", weights, images.train, images.test, self.job.device]
        run([*judge, self.setting.amount(10_000, 50_000, 30), file], self.cores)
        return float(file.read_text())
