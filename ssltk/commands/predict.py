"""`ssltk predict`: an answer for every image, from a few labelled ones."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ssltk import console
from ssltk.commands.embedder import embedding
from ssltk.commands.labels.fit import learn, open_with_domains, pool_of
from ssltk.commands.labels.learned import listed
from ssltk.commands.labels.page import page_beside, write_page
from ssltk.commands.labels.pool import Labelled, Pool
from ssltk.commands.labels.prediction import Prediction
from ssltk.commands.labels.table import KINDS, LabelTable
from ssltk.commands.outputs import Output
from ssltk.commands.select import guesses_for, worth_labelling
from ssltk.commands.settings import Settings
from ssltk.commands.spreadsheets import write_table
from ssltk.errors import UserError
from ssltk.inference.card import ModelName
from ssltk.inference.forward import Tap
from ssltk.recipe.reader import Overrides
from ssltk.recipe.settings import Data

SHOWN, TO_LABEL = 3, 50


def predict(
    model: ModelName,
    labelled: Any,
    source: Any,
    out: str | os.PathLike[str] | None = None,
    *,
    layer: str = "features",
    overrides: Overrides = (),
) -> Prediction:
    """Learn from the labels of `labelled`, which may be a list of sources, and from all the images. Label `source`.

    `out` names a CSV file. The doubted labels and the images to label next go beside it.
    """
    settings = Settings(model, overrides)
    inputs = [*(labelled if isinstance(labelled, list) else [labelled]), source]
    sheets = None if out is None else _Sheets(Path(out), inputs, settings.data)
    examples = Labelled.open(settings, labelled)
    examples.check(has_source=True)
    images = open_with_domains(settings, source, examples)
    with embedding(settings, [*examples.sources, images][0], Tap(layer)) as embedder:
        learned, _ = learn(embedder, pool_of(embedder, examples, images))
        pool, (prediction, doubts) = learned.pool, learned.answer()
        next_rows = worth_labelling(pool, doubts, TO_LABEL)
        prediction = prediction.having(to_label=prediction.keys[next_rows].tolist())
        _say(prediction, pool, next_rows)
        if sheets:
            table = sheets.write(prediction, pool, next_rows)
            write_page(sheets.page, table, pool.source, images, embedder.model.bands, prediction)
    return prediction


class _Sheets:
    """The labels, the doubted ones, and the images to label next. That table grows, once people have written in it."""

    def __init__(self, out: Path, inputs: Sequence[Any], data: Data) -> None:
        doubted, self.next = (out.parent / f"{out.stem}.{x}" for x in ("doubted.csv", "next.csv"))
        read = {os.path.realpath(place) for place in inputs if isinstance(place, str | os.PathLike)}
        for file in (out, doubted):
            if os.path.realpath(file) in read:
                raise UserError(f"{file} is read by this command, and would be overwritten. Name another output.")
        self.labels, self.doubted = (Output.checked(file, ".csv", "predict") for file in (out, doubted))
        self.page, self.data = page_beside(self.next), data
        self.is_read = os.path.realpath(self.next) in read
        self._filled_in()

    def write(self, prediction: Prediction, pool: Pool, next_rows: list[int]) -> LabelTable:
        columns = prediction.columns
        cells = [
            x.tolist() if x.dtype == "float32" or x.dtype.kind == "U" else _as_texts(x.tolist())
            for x in columns.values()
        ]
        write_table(self.labels, list(columns), zip(*cells, strict=True))
        console.say("wrote", f"{self.labels.path}: an answer for each of {len(prediction.keys):,} images")
        if pool.kind == "label":
            with_paths = any(record.path for record in pool.labelled.records)
            doubts = ((*x[:4], x.path or "") if with_paths else x[:4] for x in prediction.doubted)
            write_table(self.doubted, ["key", "label", "suggested", "confidence"] + ["path"] * with_paths, doubts)
            count = f"{len(prediction.doubted):,} of {len(pool.labelled):,}"
            console.say("wrote", f"{self.doubted.path}: {count} given labels to check, the most doubtful first")
        return self._write_next(prediction, pool, next_rows)

    def _write_next(self, prediction: Prediction, pool: Pool, rows: list[int]) -> LabelTable:
        if table := self._filled_in():
            if not self.is_read and any(table.labels):
                console.say("note", f"the labels in {self.next} were not used. Give it with --also, or in LABELLED")
            known = table.listed(pool.source)
            rows = [row for row in rows if row not in known]
            table = table.add(pool.source, guesses_for(prediction, rows))
        else:
            with Output(self.next, "predict").writing() as draft:
                empty = LabelTable.new(self.next, pool.kind, self.data)
                draft.write_bytes(empty.grown(pool.source, guesses_for(prediction, rows)))
            table = LabelTable.read(self.next, self.data)
        console.say("wrote", f"{self.next}: {len(rows):,} more images to label, the most useful first")
        return table

    def _filled_in(self) -> LabelTable | None:
        try:
            Output.checked(self.next, ".csv", "predict")
        except UserError:
            table = LabelTable.with_keys(self.next, self.data)
            if not table or "guess" not in table.table.header or not {*KINDS} & {*table.table.header}:
                raise
            return table
        return None


def _as_texts(cells: list[float] | list[bool]) -> list[str]:
    """A value keeps all its digits, unlike a confidence."""
    return [str(cell).lower() if isinstance(cell, bool) else f"{cell:.15f}".rstrip("0").rstrip(".") for cell in cells]


def _say(prediction: Prediction, pool: Pool, next_rows: list[int]) -> None:
    if prediction.classes:
        counts = Counter(prediction.labels.tolist()).most_common()
        console.say("predicted", listed([f"{name or 'no class'} {count:,}" for name, count in counts]))
    if prediction.unfamiliar is not None and (count := prediction.unfamiliar.sum()):
        console.say("unfamiliar", f"{count:,} images are unlike every labelled one, and may be of other classes")
    for doubt in prediction.doubted[:SHOWN]:
        text = f"{doubt.path or doubt.key} is labelled {doubt.label}, and looks like {doubt.suggested}"
        console.say("doubted", f"{text} ({doubt.confidence:.0%})")
    for row in next_rows[:SHOWN]:
        record, guess = pool.source.records[row], f"{prediction.labels[row]}? {prediction.confidences[row]:.0%}"
        console.say("label next", f"{record.path or record.key} ({guess})")
