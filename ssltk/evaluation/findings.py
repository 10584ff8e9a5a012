"""A recipe's evaluators, run on every encoder and layer and gathered in the form of results.json."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ssltk import console
from ssltk.contracts.context import Context
from ssltk.contracts.evaluator import Evaluator, Scores
from ssltk.errors import OptionError, under
from ssltk.evaluation.measurement import Measurement, plain
from ssltk.evaluation.paired import compare
from ssltk.evaluation.results import CONTROL, RESERVED, START, TRAINED
from ssltk.evaluation.splits import BY_CLASS, Splits
from ssltk.evaluation.tables import Tables
from ssltk.evaluators.domain_probe import DomainProbe
from ssltk.evaluators.knn import Knn
from ssltk.evaluators.segmentation import Segmentation
from ssltk.inference.forward import Tap
from ssltk.inference.groups import FEWEST_GROUPS
from ssltk.recipe.options import validate
from ssltk.recipe.resolved import Choice, ScoringRecipe
from ssltk.recipe.settings import Readout

FOR_DOMAINS = {"knn": Knn, "domain_probe": DomainProbe}
FOR_MASKS = {"segmentation": Segmentation}
NEEDED = {
    "labels": "labels of two classes, on three images or more",
    "label_sets": "a `labels` column",
    "domains": "two domains",
    "masks": "masks, on three images or more",
    None: "three images or more",
}


@dataclass
class Findings:
    results: dict[str, Scores] = field(default_factory=dict)
    baselines: dict[str, dict[str, Scores]] = field(default_factory=dict)
    by_class: dict[str, dict[str, Measurement]] = field(default_factory=dict)
    """For each evaluator that scores by class, each encoder's measurement at the last layer."""
    figures: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class Evaluators:
    def __init__(self, recipe: ScoringRecipe, context: Context, only_masks: bool = False) -> None:
        for name, choice in recipe.evaluators.items():
            if name in RESERVED:
                raise OptionError(choice.key, f"results.json already uses '{name}'. Choose another key.")
            with under(f"{choice.key}.layers"):
                for layer in choice.common.layer_names:
                    context.layer_shape(layer)
        self.unasked = dict(_unasked(recipe, FOR_DOMAINS | (FOR_MASKS if only_masks else {})))
        self.choices = recipe.evaluators | self.unasked
        self.built: dict[str, Evaluator] = {name: choice.build(context) for name, choice in self.choices.items()}
        self.taps = tuple(dict.fromkeys([Tap(), *(tap for choice in self.choices.values() for tap in _taps(choice))]))
        self.train_copies = max((evaluator.train_copies for evaluator in self.built.values()), default=0)
        self.val_copies = max((evaluator.val_copies for evaluator in self.built.values()), default=0)

    def run(self, splits: Splits, raw: Tables, aligned: Tables) -> Findings:
        """Aligned features would hide from a probe of the domain what the encoder itself gives away."""
        encoders = list(dict.fromkeys(name for name, _ in raw))
        findings = Findings(baselines={name: {} for name in encoders if name not in (TRAINED, START, CONTROL)})
        for name, choice in self.choices.items():
            if name in self.unasked and name in FOR_DOMAINS and len(splits.images.domain_names) < 2:
                continue
            with under(choice.key):
                self._run_one(name, splits, raw if self.built[name].needs == "domains" else aligned, encoders, findings)
        return findings

    def _run_one(self, name: str, splits: Splits, tables: Tables, encoders: list[str], findings: Findings) -> None:
        choice, evaluator = self.choices[name], self.built[name]
        folds, taps = splits.folds(evaluator.needs), _taps(choice)
        if not folds:
            if name not in self.unasked:
                findings.notes.append(f"{name} is skipped: {_why_skipped(splits, evaluator.needs)}")
            return
        own = [x for x in encoders if x not in findings.baselines and (x != CONTROL or evaluator.needs in BY_CLASS)]
        tick = _ticker(name, len(folds) * (len(taps) * len(own) + len(findings.baselines)))

        def measure(encoder: str, tap: Tap) -> Measurement:
            return Measurement(evaluator, splits, tables[encoder, tap], folds, tick)

        layers = {}
        for tap in taps:
            measured = {encoder: measure(encoder, tap) for encoder in own}
            findings.notes += [f"{name}: {note}" for note in measured[TRAINED].scores.get("notes", [])]
            layers[tap.layer] = _entry(measured, {**choice.options, **tap._asdict()})
        findings.results[name] = layers[tap.layer] | ({"layers": layers} if len(layers) > 1 else {})
        for baseline, scores in findings.baselines.items():
            measured[baseline] = measure(baseline, Tap())
            scores[name] = _bare(measured[baseline])
        if (figure := evaluator.figure(*measured[TRAINED].features(folds[0]))) is not None:
            findings.figures[name] = figure
        if evaluator.needs in BY_CLASS and measured[TRAINED].metric:
            findings.by_class[name] = {key: x for key, x in measured.items() if x.metric == measured[TRAINED].metric}


def _unasked(recipe: ScoringRecipe, classes: Mapping[str, type]) -> Iterator[tuple[str, Choice[Readout]]]:
    """What a set with domains or masks gets unasked, unless the recipe sets it to false or has no evaluators."""
    chosen = [choice.cls for choice in recipe.evaluators.values()]
    for name, cls in classes.items():
        key = f"evaluators.{name}"
        if chosen and cls not in chosen and name not in recipe.evaluators and key not in recipe.merged.origins:
            yield name, Choice(key, name, cls, validate({}, key, cls)[0], Readout())


def _taps(choice: Choice[Readout]) -> list[Tap]:
    return [Tap(layer, choice.common.pool, choice.common.pool_to) for layer in choice.common.layer_names]


def _why_skipped(splits: Splits, needs: str | None) -> str:
    usable = splits.kept & splits.having(needs)
    if usable.any() and splits.trained[usable].all():
        return f"an encoder here trained on the labels of all {int(usable.sum()):,} images"
    if (count := len(set(splits.groups[usable.numpy()].tolist()))) < FEWEST_GROUPS <= usable.sum():
        return f"the images are in too few groups to divide, {count}, by data.columns.group and their near-duplicates"
    return f"it needs {NEEDED[needs]}"


def _entry(measured: Mapping[str, Measurement], options: dict[str, Any]) -> Scores:
    trained = measured[TRAINED]
    counts = {"train_images": len(trained.folds[0].train), "val_images": len(trained.images)}
    settings = plain(options) | trained.scores.get("settings", {}) | counts | {"folds": len(trained.folds)}
    entry = _bare(trained) | {"settings": settings}
    if CONTROL in measured:
        entry[CONTROL] = _bare(measured[CONTROL])
    if START in measured:
        entry["untrained"] = _bare(measured[START])
        if trained.evaluator.needs in BY_CLASS and trained.metric and trained.metric == measured[START].metric:
            entry["interval"] = plain(compare(trained, measured[START]).interval)
    return entry


def _bare(measurement: Measurement) -> Scores:
    return {key: value for key, value in measurement.scores.items() if key not in ("notes", "settings")}


def _ticker(name: str, total: int) -> Callable[[], None]:
    """A long fit shows its own progress. This speaks for many short ones."""
    done, printed = 0, time.monotonic()

    def tick() -> None:
        nonlocal done, printed
        done += 1
        if done < total and time.monotonic() - printed > console.SECONDS_BETWEEN_PLAIN_LINES:
            console.say(name, f"{done} of {total} fits done")
            printed = time.monotonic()

    return tick
