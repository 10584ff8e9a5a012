"""The main job: check everything, train or resume, export, evaluate and report."""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from ssltk import console, distributed, hardware
from ssltk.data.feeding import choose_canvas
from ssltk.data.opening import open_source
from ssltk.data.skipping import Skipped
from ssltk.errors import OptionError, under
from ssltk.evaluation.scoring import Panel, open_sets
from ssltk.jobs.finishing import announce_run, finish
from ssltk.jobs.fitting import fit
from ssltk.jobs.plan import Plan
from ssltk.recipe.reading import Overrides, find_recipe, parse_overrides, read_recipe
from ssltk.recipe.resolved import Recipe
from ssltk.runs import RunFolder
from ssltk.training import trackers
from ssltk.training.assembly import assemble
from ssltk.training.optimizer import build_optimizer
from ssltk.training.placement import place
from ssltk.training.precision import DTYPES, accelerating
from ssltk.training.rehearsal import rehearse


def train(recipe: str | Path, overrides: Overrides = ()) -> dict[str, Any]:
    """Run a recipe, given by path or by a shipped name, and return what its results.json holds.

    `overrides` are strings such as "train.steps=100", or a mapping from dotted keys to values. A second call resumes an
    unfinished run, and returns a finished one's results. Processes other than the main one return an empty dict.
    """
    started = time.monotonic()
    file = find_recipe(recipe)
    unchanged = read_recipe(file)
    draft = unchanged.changed(parse_overrides(overrides), None)
    with draft.locating(), ExitStack() as stack:
        resolved = Recipe(draft)
        folder = RunFolder.for_recipe(resolved, file, unchanged)
        folder.check_fits(resolved)
        if not folder.finished:
            accelerator, precision = stack.enter_context(accelerating(resolved.train.precision))
            plan = _plan(resolved, folder, accelerator, precision, started)
            if distributed.on_main(lambda: _claim(plan, stack)):
                fitted = fit(plan)
                with distributed.alone():
                    return finish(plan, fitted) if accelerator.is_main_process else {}
        console.say("finished", f"{folder} is complete; delete it, or set output=DIR, to train again")
        results = folder.read_results()
        announce_run(results, folder)
        return results


def _plan(recipe: Recipe, folder: RunFolder, accelerator: Accelerator, precision: str, started: float) -> Plan:
    """Everything that can be wrong with a recipe comes out here, before a file is written or an image decoded."""
    hardware.use_cores(recipe.train.threads)
    trackers.check_installed(recipe.train.trackers)
    if not recipe.data.train:
        raise OptionError("data.train", "name the images to train on, as in data.train=path/to/images.")
    with under("data.train"):
        source = open_source(recipe.data.train, recipe.data.layout)
    fitting_set, scored_set = open_sets(recipe, source)
    method = assemble(recipe, source)
    panel = Panel(recipe, method.context)
    canvas = choose_canvas(source, recipe.data, max(method.views.sizes.values()))
    place(method, accelerator.device, DTYPES[precision])
    findings = rehearse(method, canvas, accelerator.device)
    build_optimizer(method.objective, recipe.optimizer_name, recipe.optimizer)
    if findings.reads_labels and fitting_set is source and not scored_set and recipe.evaluators:
        raise OptionError(
            "data.val", "this method trains on the labels, so its scores need images of their own. Set it."
        )
    if findings.reads_labels and all(record.label is None and record.labels for record in source.first):
        raise OptionError("data.train", "this method needs one label an image, and these images have several.")
    if recipe.schedule_name == "plateau" and not recipe.data.val:
        raise OptionError("schedule.name", "plateau watches the loss on data.val, which is not set.")
    skipped = Skipped(recipe.data.max_skipped)
    return Plan(
        recipe, folder, accelerator, precision, method, panel, source, fitting_set, scored_set, canvas, skipped, started
    )


def _claim(plan: Plan, stack: ExitStack) -> bool:
    """Lock the folder and look again, since another run may have used it meanwhile. Returns whether work is left."""
    stack.enter_context(plan.folder.locked())
    plan.folder.check_fits(plan.recipe)
    return not plan.folder.finished
