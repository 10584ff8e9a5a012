"""`ssltk eval`: score an encoder that exists already."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from ssltk import console
from ssltk.commands.outputs import Output
from ssltk.commands.settings import Settings
from ssltk.data.unreadable import Skipped
from ssltk.errors import OptionError
from ssltk.evaluation.dense import has_masks
from ssltk.evaluation.results import announce
from ssltk.evaluation.scorer import Scorer
from ssltk.evaluation.sets import open_sets
from ssltk.hardware.cores import using_cores
from ssltk.inference.card import ModelName
from ssltk.recipe.merge import Table, leaves, merge
from ssltk.recipe.reader import Overrides, shown
from ssltk.recipe.resolved import ScoringRecipe
from ssltk.runs import RunFolder, shareable

USUAL_EVALUATORS: Table = {"knn": {}, "linear": {}, "rankme": {}}


def evaluate(model: ModelName, overrides: Overrides = ()) -> dict[str, Any]:
    """Score a run folder, a timm model or a module, and return the scores in the form of results.json.

    A run is scored as its recipe says unless `overrides` say otherwise, and its folder is left as it is. With
    "output=DIR" the scores also go to DIR/results.json.
    """
    settings = Settings(model, overrides)
    inherited = replace(settings.inherited, table=settings.inherited.table | _stored_scoring(settings))
    merged = inherited.changed(_replacing_stored_sets(settings.changes), None)
    with merged.locating(), using_cores(settings.train.threads):
        recipe = ScoringRecipe(merged, settings.registry)
        output = _results_file(Path(recipe.output)) if recipe.output else None
        sets, skipped = open_sets(recipe), Skipped(recipe.data.max_skipped)
        loaded = settings.load(settings.bands_for(sets[0]), any_size=has_masks([x for x in sets if x]))
        scorer = Scorer(recipe, replace(loaded.context, inventory=sets[0]), None, skipped, loaded.bands, sets=sets)
        results = scorer.score_model(loaded.encoder, settings.card, settings.layers)
    scorer.describe()
    announce(results)
    if skipped.reasons:
        console.say("skipped", skipped.summary())
    if output:
        output.write_text(json.dumps(shareable(results), indent=2) + "\n")
        console.say("results", shown(output.path))
    return results


def _stored_scoring(settings: Settings) -> Table:
    """A run's own evaluators, sets and precision."""
    run = settings.card.named_run
    if not run:
        return {"evaluators": USUAL_EVALUATORS}
    stored = run.stored().table
    evaluators = {}
    for key, evaluator in stored["evaluators"].items():
        if evaluator["name"] in settings.registry.names("evaluator"):
            evaluators[key] = evaluator
        else:
            hint = f"Give the file that defines it, as plugins={(stored.get('plugins') or ['FILE.py'])[0]}"
            console.say("note", f"the run's evaluator '{key}' is not installed, and is left out. {hint}")
    precision = "fp32" if stored["train"].get("precision") == "fp32" else "auto"  # This device may lack its bf16.
    return {"evaluation": stored["evaluation"], "evaluators": evaluators, "train": {"precision": precision}}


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


def _results_file(output: Path) -> Output:
    file = output if output.suffix == ".json" else output / "results.json"
    run = RunFolder(file.parent)
    if run.results == file and run.recipe.exists():
        raise OptionError("output", f"{shown(output)} belongs to a run, whose results would be lost. Name another.")
    return Output.checked(file, ".json", "eval")
