"""Train a planned run, from its latest checkpoint if it has one."""

import math
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from accelerate.utils import gather_object

from ssltk import console, distributed
from ssltk.contracts.batch import Batch
from ssltk.contracts.context import Names
from ssltk.data import feeding
from ssltk.data.cached import CachedFeed
from ssltk.data.canvas import collate, stretch
from ssltk.data.opening import open_source
from ssltk.data.skipping import readable
from ssltk.data.sources import Source
from ssltk.encoders.export import export
from ssltk.errors import UserError, under
from ssltk.evaluation.monitor import Monitor
from ssltk.jobs.plan import Plan
from ssltk.training import trackers
from ssltk.training.checkpoints import Checkpoints
from ssltk.training.compilation import should_compile
from ssltk.training.loop import Check, Loop
from ssltk.training.metrics import Metrics
from ssltk.training.optimizer import Plateau
from ssltk.training.trainer import Trainer

VALIDATION_IMAGES = 2048


@dataclass
class Fitted:
    trainer: Trainer
    batch_size: int
    seconds: float
    """From the start of the job to the last step, over all its sittings."""


def fit(plan: Plan) -> Fitted:
    recipe, folder, accelerator = plan.recipe, plan.folder, plan.accelerator
    checkpoints = Checkpoints(folder.checkpoints, recipe.train.checkpoint_every)
    counters = distributed.on_main(checkpoints.counters)
    if counters:
        plan.skipped.load(folder.skipped)
    feed = _open_feed(plan, counters)
    batch_size = feeding.choose_batch_size(feed, recipe.train.batch_size)
    steps = feeding.choose_steps(feed, recipe.train, batch_size)
    compiled = should_compile(recipe.train, plan.method, accelerator.device, steps * batch_size)
    distributed.on_main(partial(_prepare_folder, plan, resuming=bool(counters)))
    trainer = Trainer(plan.method, recipe, accelerator, steps, compiled)
    _describe(plan, feed, batch_size, steps, compiled)
    if counters:
        checkpoints.load(accelerator)
        trainer.done, trainer.schedule.plateau = counters["step"], Plateau(**counters["plateau"])
        console.say("resuming", f"from step {trainer.done:,}")

    def seconds() -> float:
        return counters.get("seconds", 0) + time.monotonic() - plan.started

    def save() -> None:
        positions, reasons = zip(*gather_object([(feed.position(), plan.skipped.reasons)]), strict=True)
        plan.skipped.reasons = {name: reason for some in reasons for name, reason in some.items()}
        state = {"step": trainer.done, "data": feed.fingerprint, "positions": positions, "seconds": seconds()}
        state["plateau"] = asdict(trainer.schedule.plateau)
        distributed.on_main(
            lambda: checkpoints.save(accelerator, trainer.objective, state | {"metrics": metrics.state()})
        )
        plan.record_skipped()

    with trackers.tracking(accelerator, recipe.train.trackers, folder.path, recipe.table()) as track:
        metrics = Metrics(folder.metrics if accelerator.is_main_process else None, counters.get("metrics", {}), track)
        checks = list(_checks(plan, trainer, feed, batch_size))
        loop = Loop(trainer, metrics, batch_size, recipe.train.log_every, checks, checkpoints.due, save)
        try:
            with closing(feed.batches(batch_size, trainer.done, counters.get("positions"))) as batches:  # type: ignore[type-var]
                loop.run(batches)
        except UserError:
            plan.record_skipped()
            raise
    return Fitted(trainer, batch_size, seconds())


def sample_batch(plan: Plan, source: Source, count: int) -> Batch:
    """A fixed choice of images on the training canvas, labelled as the training set is."""
    images = readable(source.sample(count), partial(stretch, canvas=plan.canvas), plan.skipped, torch.get_num_threads())
    return collate(images, plan.canvas, plan.source if plan.source.counted else Names())


def _open_feed(plan: Plan, counters: dict[str, Any]) -> feeding.Feed:
    device = plan.accelerator.device
    try:
        feed = feeding.open_feed(plan.source, plan.recipe.data, plan.recipe.train, plan.canvas, device, plan.skipped)
    except UserError:
        if plan.skipped.reasons and plan.accelerator.is_main_process:
            plan.folder.write_recipe(plan.recipe)
            plan.record_skipped()
        raise
    if counters and counters["data"] != feed.fingerprint:
        raise UserError(
            f"data.train has changed since {plan.folder} was saved at step {counters['step']:,}. "
            "Restore the data to resume, or set another output=DIR to start again."
        )
    return feed


def _prepare_folder(plan: Plan, resuming: bool) -> None:
    plan.folder.write_recipe(plan.recipe)
    if not resuming:
        plan.folder.skipped.unlink(missing_ok=True)
        export(plan.method.objective.encoder, plan.folder.start, plan.method.context, plan.recipe.encoder.options)
    plan.record_skipped()


def _describe(plan: Plan, feed: feeding.Feed, batch_size: int, steps: int, compiled: bool) -> None:
    objective, accelerator, cached = plan.method.objective, plan.accelerator, isinstance(feed, CachedFeed)
    console.say("train", f"{plan.source}; {'cached' if cached else 'streamed'}")
    for label, source in (("transfer", plan.fitting_set), ("val", plan.scored_set)):
        if source and source is not plan.source:
            if plan.source.counted and source.estimated_count() < 1e5:
                source.census  # noqa: B018 - counting it is cheap beside the training set
            console.say(label, str(source))
    if plan.skipped.reasons:
        console.say("skipped", f"{plan.skipped.summary()} (all are in {plan.folder.skipped.name})")
    encoder = plan.recipe.encoder
    millions = sum(parameter.numel() for parameter in objective.encoder.parameters()) / 1e6
    terms = " + ".join(term.name for term in objective.terms)
    console.say("method", f"{terms} on {encoder.options.get('model', encoder.name)} ({millions:.1f}M parameters)")
    device = (
        torch.cuda.get_device_name(accelerator.device) if accelerator.device.type == "cuda" else accelerator.device.type
    )
    threads, processes = torch.get_num_threads(), accelerator.num_processes
    setup = [device, plan.precision, f"{threads} thread{'s' * (threads > 1)}"]
    console.say("device", ", ".join(setup + [f"{processes} processes"] * (processes > 1) + ["compiled"] * compiled))
    console.say("plan", f"{steps:,} steps of {batch_size} images at {plan.method.context.size} px, into {plan.folder}")


def _checks(plan: Plan, trainer: Trainer, feed: feeding.Feed, batch_size: int) -> Iterator[Check]:
    recipe = plan.recipe
    if recipe.evaluation.every:
        encoder, size = trainer.objective.encoder, plan.method.context.size
        monitor = Monitor(encoder, size, plan.fitting_set, plan.scored_set, plan.skipped)
        yield recipe.evaluation.every, partial(distributed.on_main, monitor)
    if recipe.schedule_name == "plateau" and recipe.data.val:
        with under("data.val"):
            images = sample_batch(plan, open_source(recipe.data.val, recipe.data.layout), VALIDATION_IMAGES)
            batches = _equal_batches(images, batch_size)

        def watch() -> dict[str, float]:
            loss = trainer.validation_loss(batches)
            trainer.schedule.plateau.observe(loss)
            return {"validation_loss": loss}

        yield recipe.schedule.every or math.ceil((feed.count or batch_size * trainer.steps / 30) / batch_size), watch


def _equal_batches(images: Batch, batch_size: int) -> list[Batch]:
    """This process's share of each whole batch, in a fixed mixed order."""
    share = min(batch_size, len(images)) // distributed.processes()
    if share < 2:
        raise UserError("the plateau schedule needs at least two validation images a process.")
    size = share * distributed.processes()
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))[: len(images) // size * size]
    return [images.take(rows[distributed.own_rows(share)]) for rows in order.split(size)]
