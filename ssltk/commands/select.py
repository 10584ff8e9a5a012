"""`ssltk select`: the images most worth labelling, added to a table, and a page to label them on."""

import os
from collections.abc import Collection, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ssltk import console, files
from ssltk.commands.embedder import Embedder, embedding
from ssltk.commands.labels.fit import learn, open_with_domains, pool_of
from ssltk.commands.labels.page import page_beside, write_page
from ssltk.commands.labels.pool import Labelled, Pool
from ssltk.commands.labels.prediction import Prediction
from ssltk.commands.labels.table import KINDS, Cells, LabelTable
from ssltk.commands.settings import Settings
from ssltk.errors import UserError
from ssltk.inference.card import ModelName
from ssltk.inference.forward import Tap
from ssltk.recipe.reader import Overrides
from ssltk.tasks.selection import MOST_CHOSEN, choose

FEWEST_TO_LEARN_FROM = 5


def select(
    model: ModelName,
    source: Any,
    table: str | os.PathLike[str] | None = None,
    count: int = 40,
    *,
    layer: str = "features",
    overrides: Overrides = (),
) -> list[str]:
    """The keys of `count` more images to label. They are added to `table`, a CSV file whose labels guide the choice."""
    if not isinstance(count, Integral) or not 1 <= count <= MOST_CHOSEN:
        raise UserError(f"cannot choose {count} images. Ask for 1 to {MOST_CHOSEN:,} at a time.")
    settings = Settings(model, overrides)
    sheet = None if table is None else _open_table(Path(table), settings)
    page = sheet and page_beside(sheet.path)
    examples = Labelled.open(settings, sheet.path) if sheet and any(sheet.labels) else Labelled([])
    images = open_with_domains(settings, source, examples)
    with embedding(settings, images, Tap(layer)) as embedder:
        pool = pool_of(embedder, examples, images)
        pool, prediction, doubts = _doubts(embedder, pool)
        rows = worth_labelling(pool, doubts, count, sheet.listed(pool.source) if sheet else ())
        if len(rows) < count:
            console.say("note", f"only {len(rows):,} images are left that are no copies of others")
        if sheet and page:
            sheet = sheet.add(pool.source, guesses_for(prediction, rows))
            console.say("wrote", f"{sheet.path}: {len(rows):,} more images to label, the most useful first")
            known = {name for record in pool.labelled.records for name in record.classes}
            write_page(page, sheet, pool.source, images, embedder.model.bands, prediction, known)
    return [pool.source.records[row].key for row in rows]


def worth_labelling(pool: Pool, doubts: Tensor, count: int, listed: Collection[int] = ()) -> list[int]:
    """Rows of SOURCE. Those that are `listed` already will get a label, and none is a copy of those or of another."""
    source = pool.source
    waiting = [row for row in sorted(listed) if pool.given[row] < 0]
    digests, rows = np.unique(source.pixel_digests, return_index=True)
    rows = rows[(pool.given[rows] < 0) & ~np.isin(digests, source.pixel_digests[waiting])]
    known = torch.cat([pool.labelled.vectors, source.vectors[waiting]])
    return choose(source.vectors, torch.from_numpy(rows), doubts, known, count)


def guesses_for(prediction: Prediction | None, rows: Sequence[int]) -> dict[int, Cells]:
    if prediction is None:
        return {row: {} for row in rows}
    return {
        row: {"guess": str(prediction.labels[row]), "confidence": f"{prediction.confidences[row]:.4f}"} for row in rows
    }


def _open_table(path: Path, settings: Settings) -> LabelTable:
    if path.suffix.lower() != ".csv" or path.is_dir():
        raise UserError(f"cannot write {path}: give a file whose name ends in .csv.")
    files.check_writable(path)
    if path.exists() and path.stat().st_size:
        return LabelTable.read(path, settings.data)
    return LabelTable.new(path, next((x for x in KINDS if settings.data.columns.get(x)), "label"), settings.data)


def _doubts(embedder: Embedder, pool: Pool) -> tuple[Pool, Prediction | None, Tensor]:
    """Until there is something to learn from, every image is as doubtful as any other."""
    classes = {record.classes for record in pool.labelled.records}
    if len(classes) > 1 if pool.kind == "label" else len(pool.labelled) >= FEWEST_TO_LEARN_FROM:
        learned, _ = learn(embedder, pool)
        return learned.pool, *learned.answer()
    return pool, None, torch.ones(len(pool.source))
