"""What a run says of itself: on the console as it starts and ends, and under "run" in results.json."""

import inspect
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from ssltk import console
from ssltk.data.cached import CachedFeed
from ssltk.evaluation.results import announce
from ssltk.recipe.reader import shown
from ssltk.runs import RunFolder
from ssltk.training.objective import Weighted
from ssltk.training.run import Run
from ssltk.views.pipeline import Pipeline

PACKAGES = ("ssltk", "torch", "torchvision", "timm", "accelerate", "webdataset", "pillow")
Lines = list[dict[str, float]]


def describe(run: Run) -> None:
    console.say("train", f"{run.source}; {'cached' if isinstance(run.feed, CachedFeed) else 'streamed'}")
    run.scorer.describe()
    console.say("images", f"{run.bands}, on a canvas of {run.canvas} px")
    if run.skipped.reasons:
        console.say("skipped", f"{run.skipped.summary()} (all are in {run.folder.skipped.name})")
    pipelines = [part for part in run.method.views.modules() if isinstance(part, Pipeline)]
    if left_out := dict.fromkeys(name for pipeline in pipelines for name in pipeline.left_out):
        console.say("note", f"left out, since these images are not RGB: {', '.join(left_out)}")
    encoder = run.recipe.table()["encoder"]
    millions = sum(parameter.numel() for parameter in run.objective.encoder.parameters()) / 1e6
    terms = " + ".join(term.name for term in run.objective.terms)
    console.say("method", f"{terms} on {encoder.get('model', encoder['name'])} ({millions:.1f}M parameters)")
    console.say("device", ", ".join(_setup(run)))
    size = f"{run.context.size} px"
    if run.objective.encoder.size != run.context.size:
        size += f", to be scored and exported at {run.objective.encoder.size} px"
    console.say("plan", f"{run.trainer.steps:,} steps of {run.batch_size} images at {size}, into {run.folder}")


def _setup(run: Run) -> Iterator[str]:
    yield torch.cuda.get_device_name(run.device) if run.device.type == "cuda" else run.device.type
    yield run.precision
    threads = torch.get_num_threads()
    yield "1 thread" if threads == 1 else f"{threads} threads"
    if run.accelerator.num_processes > 1:
        yield f"{run.accelerator.num_processes} processes"
    if run.trainer.executor.compiled:
        yield "compiled"
    if run.trainer.executor.replayed:
        yield "replayed"


def facts(run: Run, metrics: Lines, training_seconds: float) -> dict[str, Any]:
    bounds = {}
    for term in run.objective.terms:
        logs = _final_logs(term, metrics)
        if term.weight.bounded and "measure" in logs:
            bounds[term.name] = {x: logs[x] for x in ("at_most", "at_least", "measure", "multiplier") if x in logs}
    return {
        "folder": str(run.folder.path),
        "steps": run.trainer.steps,
        "batch_size": run.batch_size,
        "size": run.objective.encoder.size,
        "training_size": run.context.size,
        "data": str(run.source),
        "images": str(run.bands),
        "canvas": run.canvas,
        "precision": run.precision,
        "training_seconds": training_seconds,
        "evaluation_seconds": run.seconds() - training_seconds,
        "skipped_images": len(run.skipped.reasons),
        "bounds": bounds,
        "profile": run.trainer.stopwatch.shares() if run.trainer.stopwatch else {},
        "snippet": run.objective.encoder.snippet(Path(shown(run.folder.encoder))),
        "plugins": {code.name: code.digest for code in run.request.code},
        "versions": {package: metadata.version(package) for package in PACKAGES},
    }


def reviews(run: Run, metrics: Lines, results: dict[str, Any]) -> list[str]:
    """The notes on changes in mid-run, and those that the terms make on themselves."""
    notes = list(run.folder.read_provenance()["changes"])
    for term in run.objective.terms:
        notes += [f"{term.name}: {note}" for note in term.criterion.review(_final_logs(term, metrics), results)]
    return notes


def meanings(run: Run) -> dict[str, str]:
    """For each evaluator and term, the first paragraph of its docstring."""
    parts = run.scorer.evaluators.built | {term.name: term.criterion for term in run.objective.terms}
    texts = {name: inspect.cleandoc(type(part).__doc__ or "") for name, part in parts.items()}
    return {name: text.partition("\n\n")[0].replace("`", "") for name, text in texts.items() if text}


def _final_logs(term: Weighted, metrics: Lines) -> dict[str, float]:
    """The means of a term's values over the last tenth of the run, and its bound."""
    tail = [line for line in metrics if line["step"] > 0.9 * metrics[-1]["step"]]
    keys = dict.fromkeys(key for line in tail for key in line if key.partition("/")[0] == term.name)
    logs = {key.partition("/")[2] or "loss": fmean(line[key] for line in tail if key in line) for key in keys}
    limits = {"at_most": term.weight.settings.at_most, "at_least": term.weight.settings.at_least}
    return {kind: limit for kind, limit in limits.items() if limit is not None} | logs


def announce_run(results: dict[str, Any], folder: RunFolder) -> None:
    run = results["run"]
    announce(results)
    for name, bound in run["bounds"].items():
        kind = "at_most" if "at_most" in bound else "at_least"
        ended = f"ends at {bound['measure']:.3g} with a multiplier of {bound['multiplier']:.3g}"
        console.say("bound", f"{name} {ended}, for {kind} = {bound[kind]:g}")
    if run["profile"]:
        console.say("profile", ", ".join(f"{section} {share:.1%}" for section, share in run["profile"].items()))
    if run["skipped_images"]:
        console.say("skipped", f"{run['skipped_images']:,} unreadable, named in {shown(folder.skipped)}")
    console.say("results", ", ".join(shown(file) for file in (folder.results, folder.report) if file.exists()))
    for number, line in enumerate(run["snippet"]):
        console.say("" if number else "load it", line)
