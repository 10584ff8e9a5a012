"""`ssltk eval`: score an encoder that exists already."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ssltk import console, files, runs
from ssltk.commands.opening import open_model
from ssltk.data.skipping import Skipped
from ssltk.errors import OptionError
from ssltk.evaluation import verdict
from ssltk.evaluation.results import announce
from ssltk.evaluation.scoring import Panel, open_sets
from ssltk.recipe.merge import leaves, merge
from ssltk.recipe.reading import Overrides, parse_overrides, shown
from ssltk.runs import RunFolder


def evaluate(model: str | Path, overrides: Overrides = ()) -> dict[str, Any]:
    """Score a run folder or a timm model, and return the scores in the form of results.json.

    A run is scored as its recipe says unless `overrides` say otherwise, and its folder is left as it is. With
    "output=DIR" the scores also go to DIR/results.json.
    """
    changes = parse_overrides(overrides)
    named = dict(leaves(changes))
    # The images named now take the place of a transfer set that the run had.
    if any(key.startswith("data.train") for key in named):
        changes = merge({"evaluation": {"train": False}}, changes)
    elif "data.val" in named:
        changes = merge({"evaluation": {"val": named["data.val"]}}, changes)
    opened = open_model(model, changes, with_start=True)
    recipe = opened.recipe
    with recipe.draft.locating():
        target = Path(recipe.output or ".")
        file = target if target.suffix == ".json" else target / "results.json"
        if recipe.output and (run := RunFolder(file.parent)).results == file and run.recipe.exists():
            raise OptionError("output", f"{shown(target)} belongs to a run, whose results would be lost. Name another.")
        train, val = open_sets(recipe)
        panel, skipped = Panel(recipe, replace(opened.context, inventory=train)), Skipped(recipe.data.max_skipped)
        evaluation = panel.run(opened.encoders, train, val, skipped)
    for label, source in (("train", train), ("val", val)):
        if source:
            console.say(label, str(source))
    results = {"format": runs.FORMAT, **evaluation.results, "verdict": verdict.judge(evaluation)}
    announce(results)
    if skipped.reasons:
        console.say("skipped", skipped.summary())
    if recipe.output:
        files.write_json(file, results)
        console.say("results", shown(file))
    return results
