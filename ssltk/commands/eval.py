"""`ssltk eval`: score an encoder that exists already."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from ssltk import console, files
from ssltk.commands.opening import ModelName, load_model, read_settings
from ssltk.data.unreadable import Skipped
from ssltk.errors import OptionError
from ssltk.evaluation.results import announce
from ssltk.evaluation.scorer import Scorer
from ssltk.evaluation.sets import open_sets
from ssltk.recipe.merge import Table, leaves, merge
from ssltk.recipe.reader import Overrides, parse_overrides, shown
from ssltk.runs import RunFolder


def evaluate(model: ModelName, overrides: Overrides = ()) -> dict[str, Any]:
    """Score a run folder, a timm model or a module, and return the scores in the form of results.json.

    A run is scored as its recipe says unless `overrides` say otherwise, and its folder is left as it is. With
    "output=DIR" the scores also go to DIR/results.json.
    """
    recipe = read_settings(model, _replacing_stored_sets(parse_overrides(overrides)), with_evaluators=True)
    run = RunFolder(Path(model)) if isinstance(model, str | os.PathLike) else None
    with recipe.merged.locating():
        file = _results_file(Path(recipe.output)) if recipe.output else None
        sets, skipped = open_sets(recipe), Skipped(recipe.data.max_skipped)
    opened = load_model(model, recipe, sets[0])
    with recipe.merged.locating():
        scorer = Scorer(recipe, replace(opened.context, inventory=sets[0]), None, skipped, opened.bands, sets=sets)
        results = scorer.score_model(opened.encoder, model, run if run and run.finished else None)
    scorer.describe()
    announce(results)
    if skipped.reasons:
        console.say("skipped", skipped.summary())
    if file:
        with files.replacing(file, _is_evals_own) as draft:
            draft.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
        console.say("results", shown(file))
    return results


def _replacing_stored_sets(changes: Table) -> Table:
    """The images that are named now take the place of those that the run was scored on."""
    named = {".".join(key.split(".")[:2]) for key, _ in leaves(changes)}
    if "data.train" in named:
        return merge({"evaluation": {"train": False}}, changes)
    if "data.val" in named:
        return merge({"evaluation": {"val": changes["data"]["val"]}}, changes)
    if "evaluation.train" in named:
        return merge({"data": {"val": False}}, changes)
    return changes


def _results_file(output: Path) -> Path:
    file = output if output.suffix == ".json" else output / "results.json"
    run = RunFolder(file.parent)
    if run.results == file and run.recipe.exists():
        raise OptionError("output", f"{shown(output)} belongs to a run, whose results would be lost. Name another.")
    files.check_writable(file, _is_evals_own)
    return file


def _is_evals_own(file: Path) -> bool:
    """A run's results, even a copy of them, also have "run"."""
    try:
        content = json.loads(file.read_bytes()) if file.is_file() else None
    except (OSError, ValueError):
        return False
    if not isinstance(content, dict) or "run" in content or "format" not in content:
        return False
    return isinstance(content.get("verdict"), dict) and {"summary", "collapsed"} <= content["verdict"].keys()
