"""Run a recipe's evaluators on the trained encoder and the starting one, on each layer and each domain."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ssltk.contracts.context import Context
from ssltk.contracts.encoder import Encoder
from ssltk.contracts.evaluator import Evaluator, Features, Scores
from ssltk.data.canvas import indices
from ssltk.data.opening import open_source
from ssltk.data.records import Census, Record, in_order
from ssltk.data.skipping import Skipped
from ssltk.data.sources import Source
from ssltk.errors import OptionError, UserError, under
from ssltk.evaluation.extraction import Extracted, Tap, extract, frame
from ssltk.evaluation.results import numbers_of
from ssltk.recipe.resolved import Choice, Recipe
from ssltk.recipe.settings import Readout

THUMBNAILS = 1000
_MISSING = {"labels": "labels of two classes", "label_sets": "a `labels` column", "domains": "two domains"}


@dataclass
class Evaluation:
    """The scores, and what the report draws."""

    results: dict[str, Scores] = field(default_factory=dict)
    by_class: list[str] = field(default_factory=list)
    """The results that rest on class labels."""
    notes: list[str] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)
    sets: list[tuple[Features, Features]] = field(default_factory=list)
    """The fitting and the scored features of each encoder's output, the trained encoder first."""
    shown: Extracted = field(default_factory=Extracted)


def open_sets(recipe: Recipe, train: Source | None = None) -> tuple[Source, Source | None]:
    """The evaluators' fitting set and scored set: those under `evaluation`, or else the training data's."""
    section = "evaluation" if recipe.evaluation.train else "data"
    chosen = recipe.evaluation if recipe.evaluation.train else recipe.data
    if not chosen.train:
        raise OptionError("data.train", "name the images, as in data.train=path/to/images.")
    if section == "evaluation" or train is None:
        with under(f"{section}.train"):
            train = open_source(chosen.train, chosen.layout)
    val = recipe.evaluation.val or chosen.val
    with under("evaluation.val" if recipe.evaluation.val else f"{section}.val"):
        if val == chosen.train:
            raise UserError("this is the training set too, so every score would be inflated. Set it to false.")
        return train, open_source(val, chosen.layout) if val else None


class Panel:
    """The evaluators, built and checked before any training."""

    def __init__(self, recipe: Recipe, context: Context) -> None:
        self.choices, self.size, self.limit = recipe.evaluators, context.size, recipe.evaluation.max_images
        self.evaluators: dict[str, Evaluator] = {name: choice.build(context) for name, choice in self.choices.items()}
        for name, choice in self.choices.items():
            if name in ("format", "verdict", "run"):
                raise OptionError(choice.key, f"results.json already uses '{name}'. Choose another key.")
            with under(f"{choice.key}.layers"):
                for layer in choice.common.layer_names:
                    context.layer_shape(layer)

    def run(self, encoders: Sequence[Encoder], train: Source, val: Source | None, skipped: Skipped) -> Evaluation:
        """`encoders` are the one to judge and, if there is one, the one that it started from."""
        taps = list(dict.fromkeys([Tap(), *(tap for choice in self.choices.values() for tap in _taps(choice))]))
        wanted = [(evaluator.train_copies, evaluator.val_copies) for evaluator in self.evaluators.values()]
        train_copies, val_copies = (max(column) for column in zip((0, 0), *wanted, strict=True))

        def read(source: Source, copies: int, thumbnails: int) -> Extracted:
            images = frame(source.sample(self.limit), encoders[0].framing(self.size), skipped)
            total = min(source.census.count, self.limit)
            return extract(encoders, images, taps, total=total, copies=copies, thumbnails=thumbnails)

        if val:
            fitting, scored = read(train, train_copies, 0), read(val, val_copies, THUMBNAILS)
        else:
            fitting = scored = read(train, max(train_copies, val_copies), THUMBNAILS)
        sets = _as_features(fitting, scored)
        evaluation = Evaluation(sets=[sets[number, Tap()] for number in range(len(encoders))], shown=scored)
        evaluation.notes += _notes_on_data(train, val, self.limit, *evaluation.sets[0])
        for name, choice in self.choices.items():
            with under(choice.key):
                self._judge(name, choice, sets, len(encoders), evaluation)
        return evaluation

    def _judge(self, name: str, choice: Choice[Readout], sets: dict, encoders: int, evaluation: Evaluation) -> None:
        evaluator, layers = self.evaluators[name], {}
        for tap in _taps(choice):
            pairs = [_usable(evaluator, *sets[number, tap]) for number in range(encoders)]
            if pairs[0] is None:
                evaluation.notes.append(f"{name} is skipped: it needs {_MISSING.get(evaluator.needs or '', 'images')}")
                return
            trained, *start = (scores_of(evaluator, *pair) for pair in pairs if pair)
            evaluation.notes += [f"{name}: {note}" for note in trained.pop("notes", [])]
            counts = {"train_images": len(pairs[0][0]), "val_images": len(pairs[0][1])}
            trained["settings"] = {**choice.options, **trained.get("settings", {}), **tap._asdict(), **counts}
            if start:
                trained["untrained"] = {
                    key: value for key, value in start[0].items() if key not in ("notes", "settings")
                }
            layers[tap.layer] = trained
        if pairs[0] and (figure := evaluator.figure(*pairs[0])) is not None:
            evaluation.figures[name] = figure
        evaluation.results[name] = _plain({**trained, "layers": layers} if len(layers) > 1 else trained)
        evaluation.by_class += [name] * (evaluator.needs in ("labels", "label_sets"))
        evaluation.notes = list(dict.fromkeys(evaluation.notes))


def _taps(choice: Choice[Readout]) -> list[Tap]:
    return [Tap(layer, choice.common.pool, choice.common.pool_to) for layer in choice.common.layer_names]


def _as_features(fitting: Extracted, scored: Extracted) -> dict[tuple[int, Tap], tuple[Features, Features]]:
    """Classes and domains are matched by name. With one set for both, a seeded tenth of it is the scored one."""
    everything = fitting.records + scored.records
    census = Census.of(everything)
    classes = in_order(census.classes.keys() | {name for record in everything for name in record.difficult})
    several = any(record.labels is not None for record in everything)
    blanks = [describe(part.records, classes, in_order(census.domains), several) for part in (fitting, scored)]
    sets = {}
    for key in fitting.vectors:
        train, val = (
            replace(blank, vectors=vectors[:, 0], augmented=vectors[:, 1:] if vectors.shape[1] > 1 else None)
            for blank, vectors in zip(blanks, (fitting.vectors[key], scored.vectors[key]), strict=True)
        )
        sets[key] = train.split() if fitting is scored else (train, val)
    return sets


def describe(
    records: Sequence[Record], classes: Sequence[str], domains: Sequence[str], several: bool = False
) -> Features:
    """All but the vectors."""
    label_sets = torch.full((len(records), len(classes)), -1, dtype=torch.int8) if several else None
    if label_sets is not None:
        places = {name: index for index, name in enumerate(classes)}
        for row, record in zip(label_sets.numpy(), records, strict=True):
            if names := record.labels or ((record.label,) if record.label else ()) or record.difficult:
                row[:] = 0
                row[[places[name] for name in names]] = 1
                row[[places[name] for name in record.difficult]] = -1
    labels, places_of = indices((x.label for x in records), classes), indices((x.domain for x in records), domains)
    return Features(torch.empty(len(records), 0), labels, places_of, tuple(classes), tuple(domains), label_sets)


def _usable(evaluator: Evaluator, train: Features, val: Features) -> tuple[Features, Features] | None:
    """The images that have what the evaluator needs, with as many copies as it asked for."""
    kept = []
    for features, copies in ((train, evaluator.train_copies), (val, evaluator.val_copies)):
        augmented = features.augmented[:, :copies] if copies and features.augmented is not None else None
        features = replace(features, augmented=augmented)
        if evaluator.needs:
            values = getattr(features, evaluator.needs)
            if values is None:
                return None
            features = features.take((values >= 0).reshape(len(values), -1 if len(values) else 1).any(1))
        kept.append(features)
    varied = evaluator.needs is None or len(getattr(kept[0], evaluator.needs).unique()) > 1
    return (kept[0], kept[1]) if varied and len(kept[0]) > 1 and len(kept[1]) else None


def scores_of(evaluator: Evaluator, train: Features, val: Features) -> Scores:
    scores = evaluator.score(train, val)
    if not isinstance(scores, dict):
        raise UserError(
            f"{type(evaluator).__name__}.score returned a {type(scores).__name__}. Return a dict of numbers."
        )
    if "domains" not in scores:
        parts = {name: evaluator.score(train, val.take(mask)) for name, mask in val.domain_masks().items()}
        scores["domains"] = {name: numbers_of(_plain(part)) for name, part in parts.items()}
    return _plain(scores)


def _plain(value: Any) -> Any:
    """As JSON holds it, which has no NaN."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int | str | None) else str(value)


def _notes_on_data(train: Source, val: Source | None, limit: int, fitting: Features, scored: Features) -> list[str]:
    notes = [
        f"evaluation uses a random {limit:,} of the {source.census.count:,} images in {source.name}"
        " (evaluation.max_images)"
        for source in (train, val)
        if source and source.census.count > limit
    ]
    unseen = sorted(set(scored.labels.tolist()) - set(fitting.labels.tolist()) - {-1})
    if unseen and (fitting.labels >= 0).any():
        names = ", ".join(scored.class_names[index] for index in unseen[:5]) + ", ..." * (len(unseen) > 5)
        notes.append(f"no training image has the class {names}, so its scored images count as wrong")
    if (unlabelled := int((fitting.labels < 0).sum() + (scored.labels < 0).sum())) < len(fitting) + len(scored):
        notes += [f"{unlabelled:,} images have no label, and are left out of the scores that need one"] * bool(
            unlabelled
        )
    return notes
