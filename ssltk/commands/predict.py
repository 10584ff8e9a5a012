"""`ssltk predict`: a label and a confidence for every image, from a few labelled ones."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ssltk import console
from ssltk.commands.domains import align, stored_means
from ssltk.commands.features import Embedded, Embedder
from ssltk.commands.labelled import Doubt, Learned, check_finite, check_labels, learn
from ssltk.commands.opening import ModelName, load_model, open_images, read_settings
from ssltk.commands.spreadsheets import Spreadsheet
from ssltk.data.records import Record
from ssltk.errors import UserError
from ssltk.evaluation.alignment import NO_DOMAIN
from ssltk.evaluators.nearest import nearest
from ssltk.recipe.reader import Overrides

TO_LABEL, CANDIDATES, SHOWN, ROWS_AT_ONCE = 50, 2000, 3, 4096
COLUMNS = ("key", "label", "confidence")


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
    recipe = read_settings(model, overrides)
    examples, images = open_images(model, recipe, labelled, labelled=True), open_images(model, recipe, source)
    check_labels(examples)
    loaded = load_model(model, recipe, examples)
    with Embedder(loaded, layer) as embedder:
        learned = learn(embedder, examples)
        found = embedder.embed_source(images)
    check_finite(found)
    # Two sets without domains need not come from one source, so the second does not inherit the first's mean.
    named = {name: mean for name, mean in learned.means.items() if name != NO_DOMAIN}
    align(loaded, found, {**named, **stored_means(loaded, layer)})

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


def worth_labelling(found: Embedded, margins: Tensor, labelled: Embedded) -> list[int]:
    """Rows of uncertain images that are like many other uncertain ones, and unlike the labelled and each other.

    This is greedy facility location, in which an image counts by one less the margin of its likeliest class.
    """
    seen = set(labelled.digests)
    rows: list[int] = []
    for row in margins.argsort(stable=True).tolist():
        if found.digests[row] not in seen and len(rows) < CANDIDATES:
            seen.add(found.digests[row])
            rows.append(row)
    if not rows:
        return []
    centre = F.normalize(labelled.vectors).mean(0)
    units, doubt = F.normalize(F.normalize(found.vectors[rows]) - centre), (1 - margins[rows]).clamp(min=1e-6)
    similarities = units @ units.T
    covered = nearest(F.normalize(labelled.vectors) - centre, units, 1)[0][:, 0].clamp(min=0)
    chosen: list[int] = []
    for _ in range(min(TO_LABEL, len(rows))):
        gains = doubt * ((similarities - covered).clamp_(min=0) @ doubt)
        gains[chosen] = -1
        chosen.append(int(gains.argmax()))
        covered = covered.maximum(similarities[chosen[-1]])
    return [rows[index] for index in chosen]


def _spreadsheets(out: Path, inputs: Sequence[Any]) -> list[Spreadsheet]:
    Spreadsheet(out, COLUMNS).check_writable()
    sheets = [
        Spreadsheet(out, COLUMNS),
        Spreadsheet(out.with_suffix(".doubted.csv"), ("key", "label", "suggested", "confidence")),
        Spreadsheet(out.with_suffix(".next.csv"), ("key", "guess", "confidence")),
    ]
    read = {os.path.realpath(place) for place in inputs if isinstance(place, str | os.PathLike)}
    for sheet in sheets:
        if os.path.realpath(sheet.file) in read:
            raise UserError(f"{sheet.file} is read by this command, and would be overwritten. Name another output.")
    for sheet in sheets[1:]:
        sheet.check_writable()
    return sheets


def _say(prediction: Prediction, records: list[Record], next_rows: list[int]) -> None:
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
    sheets: list[Spreadsheet], prediction: Prediction, learned: Learned, records: list[Record], next_rows: list[int]
) -> None:
    everything, doubted, to_label = sheets
    packed = any(record.path for record in records)

    def line(row: int) -> list[str | float]:
        cells: list[str | float] = [records[row].key, str(prediction.labels[row]), float(prediction.confidences[row])]
        return [*cells, records[row].path or ""] if packed else cells

    everything.write(map(line, range(len(records))), packed)
    console.say("wrote", f"{everything.file}: a label and a confidence for {len(records):,} images")
    with_paths = any(record.path for record in learned.images.records)
    doubted.write(([*x[:4], x.path or ""] if with_paths else x[:4] for x in learned.doubted), with_paths)
    count = f"{len(learned.doubted):,} of {len(learned.images.records):,}"
    console.say("wrote", f"{doubted.file}: {count} given labels to check, the most doubtful first")
    to_label.write(map(line, next_rows), packed)
    advice = f"{len(next_rows):,} images to label next, the most useful first" if next_rows else "all have labels"
    console.say("wrote", f"{to_label.file}: {advice}")
