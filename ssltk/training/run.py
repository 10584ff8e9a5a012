"""A run up to its last step: check, set up and train. Its `state_dict()` is the checkpoint."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object

from ssltk import console, files, urls
from ssltk.contracts.batch import Batch
from ssltk.contracts.context import Context, Names
from ssltk.contracts.encoder import Encoder
from ssltk.data import feeds
from ssltk.data.bands import Bands
from ssltk.data.cached import CachedFeed
from ssltk.data.canvas import collate, stretch
from ssltk.data.sources import Source, open_source
from ssltk.data.unreadable import Skipped, readable
from ssltk.encoders.export import export
from ssltk.errors import Diverged, Interrupted, OptionError, UserError, under
from ssltk.evaluation.scorer import Scorer
from ssltk.hardware import distributed
from ssltk.hardware.cores import share_cores
from ssltk.hardware.precision import DTYPES
from ssltk.layers import keeping_modes
from ssltk.runs import RunFolder
from ssltk.seeds import derive
from ssltk.training import checkpoints, memory, provenance, samples, trackers
from ssltk.training.assembly import assemble
from ssltk.training.compilation import should_compile
from ssltk.training.interrupts import Interrupts
from ssltk.training.metrics import Metrics, Pace
from ssltk.training.optimizers import build_optimizer
from ssltk.training.rehearsal import rehearse
from ssltk.training.replay import can_replay, wants_replay
from ssltk.training.request import LENGTH, Changes, Request, different_run, reads_more_files, was_read_otherwise
from ssltk.training.trainer import Trainer, seed_globally

Check = tuple[int, Callable[[], dict[str, float]]]
"""How many steps lie between its calls, and what gives more values for the log."""


class Run:
    def __init__(
        self,
        request: Request,
        folder: RunFolder,
        source: Source,
        accelerator: Accelerator,
        precision: str,
        started: float,
    ) -> None:
        """Everything that can be wrong with a recipe comes out here, before a file is written or the set decoded."""
        self.request, self.recipe, self.folder, self.source = request, request.recipe, folder, source
        self.accelerator, self.device = accelerator, accelerator.device
        self.precision, self.started = precision, started
        self.changes: Changes = {}
        self.checkpoints = checkpoints.Checkpoints(folder.checkpoints, self.recipe.train.checkpoint_every)
        self.skipped = Skipped(self.recipe.data.max_skipped)
        # What was chosen from the images or the device stays as it was when the run began.
        self.chosen = folder.read_provenance() if folder.has_work else {}
        recipe = self.recipe
        trackers.check_installed(recipe.train.trackers)
        if recipe.schedule_name == "plateau" and recipe.data.val is None:
            raise OptionError("schedule.name", "plateau watches the loss on data.val, which is not set.")
        self.bands = Bands.from_json(self.chosen["bands"]) if self.chosen else samples.bands_of(recipe, source)
        size = self.chosen.get("size", 0)
        if recipe.chooses_size and not size:
            encoder: Any = recipe.encoder.cls
            size = encoder.view_size(recipe.encoder.options, source.longest_side() or None, self.device)
        context = Context(source, size=size, channels=self.bands.count, images=source.length, device=self.device)
        self.method = assemble(recipe, replace(context, settled=folder.has_work, bands=self.bands.as_json()))
        self.objective, self.context = self.method.objective, self.method.context
        self.objective.encoder.extras["bands"] = self.bands.as_json()
        self.largest_view = max(self.context.views.values())
        self.canvas = self.chosen.get("canvas") or feeds.choose_canvas(source, recipe.data, self.largest_view)
        self.method.place(self.device, DTYPES[precision])
        if self.device.type != "cpu":  # A lazy layer draws its weights there.
            seed_globally(derive(recipe.train.seed, "rehearsal"), self.device)
        replay = wants_replay(recipe.train, self.device)
        findings = rehearse(self.method, self.canvas, self.device, replay)
        self.replay = replay and can_replay(recipe.train, findings.obstacles)
        build_optimizer(self.objective, recipe.optimizer_name, recipe.optimizer)
        if findings.reads_labels and all(record.label is None and record.labels for record in source.first):
            raise OptionError("data.train", "this method needs one label an image, and these images have several.")
        self.scorer = Scorer(recipe, self.context, source, self.skipped, self.bands, reads_labels=findings.reads_labels)

    def set_up(self) -> None:
        """Open the images, fit the step to the device and begin the folder."""
        recipe = self.recipe
        self.saved = distributed.on_main(self._latest_counters)
        self._open_feed()
        self.batch_size = feeds.choose_batch_size(self.feed, recipe.train.batch_size)
        steps = feeds.choose_steps(self.feed, recipe.train, self.batch_size)
        images, left = self.batch_size // self.accelerator.num_processes, steps - self.saved.get("step", 0)
        sizes = memory.choose_micro_batches(self.method, recipe, images, self.canvas, self.device) if left > 0 else {}
        compile = should_compile(recipe.train, self.method, self.device, left * images)
        distributed.on_main(partial(self._prepare_folder, steps))
        self.trainer = Trainer(
            self.method, recipe, self.accelerator, steps, compile=compile, replay=self.replay, micro_batches=sizes
        )
        self.weight_limit = checkpoints.EXPLODED * max(checkpoints.largest_weight(self.objective), 1)
        self.micro_batches = sizes

    def train(self) -> None:
        """From the latest checkpoint, if there is one."""
        recipe, main, steps = self.recipe, self.accelerator.is_main_process, self.trainer.steps
        for share, size in self.micro_batches.items():
            memory.announce(self.method, share, size, self.batch_size // self.accelerator.num_processes)
        if self.saved:
            self.checkpoints.load(self.trainer.load_state_dict)
            console.say("resuming", f"from step {self.trainer.done:,}")
        if isinstance(self.feed, CachedFeed) and self.trainer.done < steps:
            samples.prepare_terms(self.objective, self.feed.images, self.device)
        if self.trainer.done < steps:
            samples.calibrate_terms(self.objective, self.sample, self.device)
        with trackers.tracking(recipe.train.trackers if main else (), self.folder, recipe.table()) as track:
            self.metrics = Metrics(self.folder.metrics if main else None, self.saved.get("metrics", {}), track)
            tuning = torch.backends.cudnn.benchmark
            try:
                torch.backends.cudnn.benchmark = True  # Only now, or it would also tune for the rehearsal's shapes.
                self._loop(list(self._checks()))
            except Diverged:
                if main:
                    self.folder.record(diverged=True)
                raise
            finally:
                torch.backends.cudnn.benchmark = tuning
                self.trainer.release()
                self.record_skipped()

    def _loop(self, checks: list[Check]) -> None:
        trainer, pace, first = self.trainer, Pace(self.batch_size), self.trainer.done
        with Interrupts() as interrupts, console.progress("training", trainer.steps, first) as advance:
            stream = self.feed.batches(self.batch_size, first, self.saved.get("positions"), interrupts.asked)
            with closing(stream) as batches:
                while trainer.done < trainer.steps:
                    with self.objective.timed("data"):
                        batch = pace.fetch(batches)
                    if batch is None:  # A stalled stream was told to stop.
                        if self.accelerator.num_processes == 1 and trainer.done:
                            self.save()
                        raise Interrupted(interrupts.signal)
                    if not trainer.executor.compiled:  # Another number of threads would have it compiled anew.
                        share_cores()
                    self.metrics.add(trainer.step(batch), trainer.done)
                    step, last = trainer.done, trainer.done == trainer.steps
                    if trainer.stopwatch and step == first + 1 and not last:
                        trainer.stopwatch.restart()  # The first step also sets up kernels and workers.
                    due = [check for every, check in checks if step % every == 0]
                    logging = due or last or step % self.recipe.train.log_every == 0
                    advance(1, self._log(pace, due) if logging else "")
                    signal, saving = interrupts.agree(self.checkpoints.due(step))
                    if signal or saving or last:
                        self.save()
                    if signal:
                        raise Interrupted(signal)

    def state_dict(self) -> dict[str, Any]:
        """Every process must call it. Only the main one's is whole."""
        self.metrics.settle(self.trainer.done)
        positions, reasons = zip(*gather_object([(self.feed.position(), self.skipped.reasons)]), strict=True)
        for some in reasons:
            self.skipped.reasons.update(some)
        return self.trainer.state_dict() | {
            "data": self.feed.fingerprint,
            "withheld": self.scorer.withheld,
            "positions": positions,
            "metrics": self.metrics.state(),
            "seconds": self.seconds(),
            "exploded": checkpoints.largest_weight(self.objective) > self.weight_limit,
        }

    def save(self) -> None:
        state = self.state_dict()

        def write() -> None:
            checkpoints.check_finite(self.objective, self.trainer.done)
            self.checkpoints.save(state)

        distributed.on_main(write)
        self.record_skipped()

    def seconds(self) -> float:
        """Since the run began, without the time between a stop and its resumption."""
        return self.saved.get("seconds", 0) + time.monotonic() - self.started

    def sample(self, count: int, source: Source | None = None) -> Batch:
        """A fixed choice of images on the training canvas, labelled as the training set is."""
        if source is None and isinstance(self.feed, CachedFeed):
            return self.feed.images.take(samples.shuffled_rows(len(self.feed.images))[:count])
        records = (source or self.scorer.training_source).sample(count, labelled_first=False)
        read = partial(stretch, canvas=self.canvas, bands=self.bands)
        images = readable(records, read, self.skipped, torch.get_num_threads())
        return collate(images, self.canvas, self.source if self.source.counted else Names(), self.bands)

    def export(self, encoder: Encoder, path: Path) -> None:
        export(encoder, path, self.context, self.recipe.encoder.options)

    def record_skipped(self) -> None:
        if self.skipped.reasons and self.accelerator.is_main_process:
            files.write_text(self.folder.skipped, urls.cleaned(self.skipped.as_lines()))

    def _latest_counters(self) -> dict[str, Any]:
        if self.changes.keys() - LENGTH:
            self.checkpoints.drop_exploded()
        if self.folder.finished and not self.checkpoints.latest():
            raise UserError(f"{self.folder} has no checkpoint to go on from. Set another output=DIR.")
        return self.checkpoints.counters()

    def _open_feed(self) -> None:
        recipe, saved = self.recipe, self.saved
        if saved:
            self.skipped.load(self.folder.skipped)
        if saved and saved.get("withheld", 0) != self.scorer.withheld:
            raise UserError(
                f"{self.folder} began with other labels held back for scoring. Set data.val as it was then."
            )
        try:
            self.feed = feeds.open_feed(
                self.scorer.training_source,
                recipe.data,
                recipe.train,
                self.canvas,
                self.device,
                self.skipped,
                self.bands,
                largest_view=None if self.chosen else self.largest_view,
                saved=saved.get("data"),
            )
        except UserError:
            if self.skipped.reasons and self.accelerator.is_main_process and not self.folder.has_work:
                self.folder.write_recipe(recipe.table())
                self.record_skipped()
            raise
        self.canvas = self.feed.canvas
        if saved and saved["data"] != self.feed.fingerprint and not was_read_otherwise(self.folder):
            if not reads_more_files(self.folder, self.source):
                raise UserError(
                    f"data.train has changed since {self.folder} was saved at step {saved['step']:,}. "
                    "Restore the data to resume, or set another output=DIR to start again."
                )
            self.changes["data.train"] = "without them", "read with its HEIC, DICOM and JPEG 2000 files"

    def _prepare_folder(self, steps: int) -> None:
        folder, done = self.folder, self.saved.get("step", 0)
        if self.changes.keys() & LENGTH and steps <= done:
            raise different_run(folder, self.changes)
        if folder.finished:
            folder.results.replace(folder.path / f"results-{done:09d}.json")
            folder.report.unlink(missing_ok=True)
        if self.saved and self.saved["data"] != self.feed.fingerprint:
            self.checkpoints.amend(data=self.feed.fingerprint)
        cached, withholds_labels = isinstance(self.feed, CachedFeed), self.scorer.training_source is not self.source
        data = provenance.fingerprint(self.source, cached) if withholds_labels else self.feed.fingerprint
        images = {"bands": self.bands.as_json(), "channels": self.bands.count, "canvas": self.canvas}
        provenance.write(
            folder, self.request, self.changes, done, data=data, cached=cached, size=self.context.size, **images
        )
        if not self.saved:
            folder.skipped.unlink(missing_ok=True)
            self.export(self.objective.encoder.start(), folder.start)
        self.record_skipped()

    def _checks(self) -> Iterator[Check]:
        recipe, encoder = self.recipe, self.objective.encoder
        if recipe.evaluation.every:
            monitor = keeping_modes(encoder)(self.scorer.monitor(encoder))
            yield recipe.evaluation.every, partial(distributed.on_main, monitor)
        if recipe.schedule_name == "plateau":
            with under("data.val"):
                val = open_source(recipe.data.val, recipe.data.layout, recipe.data, "val")
                watch = samples.plateau_check(self.trainer, partial(self.sample, source=val), self.batch_size)
            epoch = (self.feed.count or self.batch_size * self.trainer.steps / 30) / self.batch_size
            yield recipe.schedule.every or math.ceil(epoch), watch

    def _log(self, pace: Pace, checks: list[Callable[[], dict[str, float]]]) -> str:
        self.metrics.settle(self.trainer.done)
        extras = {"lr": self.trainer.lr, **pace.read()}
        for check in checks:
            extras |= check()
        line = self.metrics.write(self.trainer.done, extras)
        pace.restart()
        return f"loss {line['loss']:.3f}  {line['images_per_second']:,.0f} img/s  {line['data_wait']:.0%} waiting"
