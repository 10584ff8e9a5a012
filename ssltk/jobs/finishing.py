"""After the last step: export, evaluate and report. results.json comes last, and marks the run as finished."""

import time
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from ssltk import console, files, runs
from ssltk.contracts.batch import View
from ssltk.contracts.terms import Scatter
from ssltk.encoders.export import export
from ssltk.evaluation import verdict
from ssltk.evaluation.results import announce
from ssltk.jobs.fitting import Fitted, sample_batch
from ssltk.jobs.plan import Plan
from ssltk.recipe.reading import shown
from ssltk.runs import RunFolder, read_metrics

PACKAGES = ("ssltk", "torch", "torchvision", "timm", "accelerate", "webdataset", "pillow")
SCATTER_IMAGES = 512


def finish(plan: Plan, fitted: Fitted) -> dict[str, Any]:
    folder, context, options = plan.folder, plan.method.context, plan.recipe.encoder.options
    encoder, trained_at = plan.method.objective.encoder, time.monotonic()
    try:
        export(encoder, folder.encoder, context, options)
        start = type(encoder).load(folder.start, context, options).to(plan.accelerator.device)
        evaluation = plan.panel.run([encoder.eval(), start.eval()], plan.fitting_set, plan.scored_set, plan.skipped)
        metrics = read_metrics(folder.metrics)
        results = {"format": runs.FORMAT, **evaluation.results, "verdict": verdict.judge(evaluation)}
        results["run"] = {
            "folder": str(folder.path),
            "steps": fitted.trainer.steps,
            "batch_size": fitted.batch_size,
            "size": context.size,
            "data": str(plan.source),
            "precision": plan.precision,
            "training_seconds": fitted.seconds,
            "evaluation_seconds": time.monotonic() - trained_at,
            "skipped_images": len(plan.skipped.reasons),
            "bounds": dict(_bounds(plan, metrics)),
            "profile": fitted.trainer.stopwatch.shares() if fitted.trainer.stopwatch else {},
            "snippet": encoder.snippet(Path(shown(folder.encoder))),
            "versions": {package: metadata.version(package) for package in PACKAGES},
        }
        if plan.recipe.evaluation.report:
            from ssltk.report.page import write_report  # Matplotlib and scikit-learn are slow to import.

            views, scatters = _illustrations(plan, fitted)
            write_report(folder, results, evaluation, metrics, views, scatters, plan.skipped)
        files.write_json(folder.results, results)
    except BaseException:
        console.say("note", f"the training is saved in {folder}, and the same command carries on from its end")
        raise
    finally:
        plan.record_skipped()
    announce_run(results, folder)
    return results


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
    console.say("results", f"{shown(folder.results)}" + f", {shown(folder.report)}" * folder.report.exists())
    console.say("load it", ("\n" + " " * 13).join(run["snippet"]))


def _bounds(plan: Plan, metrics: list[dict[str, float]]) -> Iterator[tuple[str, dict[str, float]]]:
    """Each bounded term's measure over the last tenth of the run."""
    tail = [line for line in metrics if line["step"] > 0.9 * metrics[-1]["step"]]
    for term in plan.method.objective.terms:
        if term.weight.bounded and tail:
            limits = {kind: getattr(term.weight.settings, kind) for kind in ("at_most", "at_least")}
            ends = {part: fmean(line[f"{term.name}/{part}"] for line in tail) for part in ("measure", "multiplier")}
            yield term.name, {kind: limit for kind, limit in limits.items() if limit is not None} | ends


def _illustrations(plan: Plan, fitted: Fitted) -> tuple[dict[str, View], list[Scatter]]:
    """Some augmented views, and what the terms want drawn."""
    images = sample_batch(plan, plan.source, SCATTER_IMAGES)
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    views: dict[str, View] = {}
    parts: dict[str, list[Scatter]] = {}
    with fitted.trainer.inspecting(images.take(rows) for rows in order.split(64)) as steps:
        for step in steps:
            views = views or step.views
            for term in plan.method.objective.terms:
                if scatter := term.criterion.scatter(step):
                    parts.setdefault(term.key, []).append(scatter)
            if not parts:
                break
    return views, [
        Scatter(
            some[0].title,
            torch.cat([x.points for x in some]).cpu(),
            torch.cat([x.groups for x in some]).cpu(),
            some[0].names,
        )
        for some in parts.values()
    ]
