"""`ssltk predict`: a label and a confidence for every image, from a few labelled ones."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ssltk import console
from ssltk.commands.embedder import check_finite, embedding
from ssltk.commands.labelled import Doubt, Learned, check_labels, learn
from ssltk.commands.outputs import Output
from ssltk.commands.settings import Settings
from ssltk.commands.spreadsheets import write_table
from ssltk.data.records import Record
from ssltk.errors import UserError
from ssltk.inference.card import ModelName
from ssltk.inference.domains import NO_DOMAIN
from ssltk.inference.forward import Tap
from ssltk.recipe.reader import Overrides
from ssltk.tasks.selection import worth_labelling

SHOWN, ROWS_AT_ONCE = 3, 4096


class Prediction(NamedTuple):
    keys: np.ndarray
    """[images], as `embed` gives them."""
    labels: np.ndarray
    """[images], text."""
    confidences: np.ndarray
    """[images]: the probability that the label is right."""
    accuracy: float | None
    """The share to expect right, by cross-validation. None where the labels allow no fair test."""
    doubted: list[Doubt]
    """Given labels that look wrong, the most doubtful first."""
    to_label: list[str]
    """The keys of the images whose labels would teach the most, the best first."""


def predict(
    model: ModelName,
    labelled: Any,
    source: Any,
    out: str | os.PathLike[str] | None = None,
    *,
    layer: str = "features",
    overrides: Overrides = (),
) -> Prediction:
    """Fit a classifier on the labelled images of `labelled`, and label every image of `source`.

    `out` names a CSV file. The doubted labels and the images to label next go beside it.
    """
    sheets = _spreadsheets(Path(out), (labelled, source)) if out is not None else []
    settings = Settings(model, overrides)
    examples, images = settings.open(labelled, labelled=True), settings.open(source)
    check_labels(examples)
    with embedding(settings, examples, Tap(layer)) as embedder:
        learned = learn(embedder, examples)
        found = embedder.embed_source(images)
        check_finite(found)
        # Two sets without domains need not come from one source, so the second does not inherit the first's mean.
        named = {name: mean for name, mean in learned.means.items() if name != NO_DOMAIN}
        found, _ = embedder.align(found, {**named, **embedder.stored_means})
        tops = [learned.classifier(some).softmax(1).topk(2) for some in found.vectors.split(ROWS_AT_ONCE)]
        probabilities, guesses = torch.cat([top.values for top in tops]), torch.cat([top.indices[:, 0] for top in tops])
        next_rows = worth_labelling(found, probabilities[:, 0] - probabilities[:, 1], learned.images)
    keys, labels = np.array(found.keys), np.array(learned.classes)[guesses.numpy()]
    confidences = probabilities[:, 0].contiguous().numpy()
    prediction = Prediction(keys, labels, confidences, learned.accuracy, learned.doubted, keys[next_rows].tolist())
    _say(prediction, found.records, next_rows)
    if sheets:
        _write(sheets, prediction, learned, found.records, next_rows)
    return prediction


def _spreadsheets(out: Path, inputs: Sequence[Any]) -> list[Output]:
    """The labels, the doubted ones, and the images to label next."""
    files = [out, out.parent / f"{out.stem}.doubted.csv", out.parent / f"{out.stem}.next.csv"]
    read = {os.path.realpath(place) for place in inputs if isinstance(place, str | os.PathLike)}
    for file in files:
        if os.path.realpath(file) in read:
            raise UserError(f"{file} is read by this command, and would be overwritten. Name another output.")
    return [Output.checked(file, ".csv", "predict") for file in files]


def _say(prediction: Prediction, records: Sequence[Record], next_rows: list[int]) -> None:
    counts = Counter(prediction.labels.tolist()).most_common()
    shares = ", ".join(f"{name} {count:,}" for name, count in counts[:5]) + (", ..." if len(counts) > 5 else "")
    console.say("predicted", f"{shares}; mean confidence {prediction.confidences.mean():.0%}")
    for doubt in prediction.doubted[:SHOWN]:
        text = f"{doubt.path or doubt.key} is labelled {doubt.label}, and looks like {doubt.suggested}"
        console.say("doubted", f"{text} ({doubt.confidence:.0%})")
    for row in next_rows[:SHOWN]:
        guess = f"{prediction.labels[row]}? {prediction.confidences[row]:.0%}"
        console.say("label next", f"{records[row].path or records[row].key} ({guess})")


def _write(
    sheets: list[Output], prediction: Prediction, learned: Learned, records: Sequence[Record], next_rows: list[int]
) -> None:
    everything, doubted, to_label = sheets
    packed = any(record.path for record in records)

    def line(row: int) -> list[str | float]:
        cells: list[str | float] = [records[row].key, str(prediction.labels[row]), float(prediction.confidences[row])]
        return [*cells, records[row].path or ""] if packed else cells

    write_table(everything, ["key", "label", "confidence"] + ["path"] * packed, map(line, range(len(records))))
    console.say("wrote", f"{everything.path}: a label and a confidence for {len(records):,} images")
    with_paths = any(record.path for record in learned.images.records)
    doubts = ((*x[:4], x.path or "") if with_paths else x[:4] for x in learned.doubted)
    write_table(doubted, ["key", "label", "suggested", "confidence"] + ["path"] * with_paths, doubts)
    count = f"{len(learned.doubted):,} of {len(learned.images.records):,}"
    console.say("wrote", f"{doubted.path}: {count} given labels to check, the most doubtful first")
    write_table(to_label, ["key", "guess", "confidence"] + ["path"] * packed, map(line, next_rows))
    advice = f"{len(next_rows):,} images to label next, the most useful first" if next_rows else "all have labels"
    console.say("wrote", f"{to_label.path}: {advice}")
