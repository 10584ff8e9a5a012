"""`ssltk train`: find the run that a command means, and see it to its end."""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ssltk import console
from ssltk.contracts.context import Context
from ssltk.data.sources import Source, open_source
from ssltk.encoders.export import load_export
from ssltk.errors import OptionError, under
from ssltk.hardware import distributed
from ssltk.hardware.cores import using_cores
from ssltk.recipe.reader import Overrides, find_recipe, parse_overrides, read_recipe, shown
from ssltk.recipe.resolved import Recipe
from ssltk.runs import RunFolder
from ssltk.training import outcome, summary
from ssltk.training.accelerator import accelerating
from ssltk.training.memory import explaining_memory
from ssltk.training.provenance import check_unchanged
from ssltk.training.request import Request
from ssltk.training.run import Run


def train(recipe: str | Path, overrides: Overrides = ()) -> dict[str, Any]:
    """Run a recipe, given by path or by a shipped name, and return what its results.json holds.

    `overrides` are strings such as "train.steps=100", or a mapping from dotted keys to values. There an array or a
    Dataset may stand for a source, a module for `encoder.model`, and a class for a component. A second call resumes an
    unfinished run, and returns a finished one's results. Processes other than the main one return an empty dict.
    """
    started, file = time.monotonic(), find_recipe(recipe)
    beside = RunFolder(file.parent)
    unchanged = beside.stored() if file == beside.recipe and beside.is_run else read_recipe(file)
    merged = unchanged.changed(parse_overrides(overrides), None)
    with merged.locating(), ExitStack() as stack:
        asked = Recipe(merged)
        stack.enter_context(using_cores(asked.train.threads))
        request = Request(asked)
        source = _open_training_set(asked)
        request.listing = source.fingerprint()
        folder = request.find_folder(file.stem, unchanged)
        request = request.for_folder(folder)
        if request.kept:
            console.say("note", f"an earlier ssltk began {folder}, which keeps its own {', '.join(request.kept)}")
        if any(key.startswith("data.") for key in request.kept):
            source = _open_training_set(request.recipe)
        changes = request.check(folder)
        if changes or not folder.finished:
            settings = request.recipe.train
            accelerator, precision = stack.enter_context(accelerating(settings.precision, settings.device))
            stack.enter_context(explaining_memory(settings.micro_batch))
            run = Run(request, folder, source, accelerator, precision, started)

            def claim() -> bool:
                """Lock the folder and look again, since another run may have used it meanwhile."""
                stack.enter_context(folder.locked())
                run.changes = request.check(folder)
                return bool(run.changes) or not folder.finished

            if distributed.on_main(claim):
                run.set_up()
                summary.describe(run)
                run.train()
                with distributed.alone():
                    return outcome.finish(run) if accelerator.is_main_process else {}
        check_unchanged(folder, request.recipe, source)
        return _show_finished(folder, request.recipe)


def _open_training_set(recipe: Recipe) -> Source:
    if recipe.data.train is None:
        raise OptionError("data.train", "name the images to train on, as in data.train=path/to/images.")
    with under("data.train"):
        return open_source(recipe.data.train, recipe.data.layout, recipe.data)


def _show_finished(folder: RunFolder, recipe: Recipe) -> dict[str, Any]:
    console.say("finished", f"{folder} is complete. Give it more train.steps to go on, or set output=DIR for a new run")
    results = folder.read_results()
    run = results["run"]
    if run["folder"] != str(folder.path):
        channels = folder.read_provenance().get("channels", 3)
        context = Context(size=run["size"], views={"x1": run["size"]}, channels=channels)
        encoder = load_export(recipe.encoder.cls, folder.encoder, context, recipe.encoder.options)
        run |= {"folder": str(folder.path), "snippet": encoder.snippet(Path(shown(folder.encoder)))}
    summary.announce_run(results, folder)
    return results
