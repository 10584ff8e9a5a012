"""`ssltk neighbours`: the images nearest to some queries."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ssltk import console
from ssltk.commands import contact_sheet
from ssltk.commands.embedder import Embedder, embedding
from ssltk.commands.settings import Settings
from ssltk.data.records import Record, as_digests
from ssltk.data.sources import Source, open_source
from ssltk.data.unreadable import Skipped
from ssltk.errors import UserError
from ssltk.inference.card import ModelName
from ssltk.inference.domains import Means, less_nearest_mean
from ssltk.inference.features import FeatureTable
from ssltk.inference.forward import Tap
from ssltk.inference.neighbours import nearest
from ssltk.recipe.reader import Overrides


class Neighbour(NamedTuple):
    key: str
    cosine: float


def neighbours(
    model: ModelName,
    source: Any,
    queries: Sequence[Any],
    k: int = 8,
    sheet: str | os.PathLike[str] | bool = False,
    *,
    layer: str = "features",
    overrides: Overrides = (),
) -> list[list[Neighbour]]:
    """Each query's `k` nearest images by cosine, the nearest first. An image is not its own neighbour.

    A query is an image file, a key in the source, or an image as an array or from Pillow. `sheet` names a PNG file to
    draw them in, and true stands for neighbours.png.
    """
    queries = [queries] if isinstance(queries, str | os.PathLike) else queries
    if k < 1 or not len(queries):
        raise UserError("give at least one query, and a k of at least 1.")
    settings = Settings(model, overrides)
    images = settings.open(source)
    file = contact_sheet.choose_file(None if sheet is True else Path(sheet), source, images) if sheet else None
    asked = _find_queries(images, queries)
    with embedding(settings, images, Tap(layer)) as embedder:
        vectors = _embed_queries(embedder, asked)
        found, means = embedder.align(embedder.embed_source(images), embedder.stored_means)
        own_rows = _own_rows(asked, found)
        if means:
            vectors = _aligned_queries(vectors, own_rows, found, means)
        cosines, rows = nearest(found.vectors, vectors, k + 1, embedder.model.device)
    near = [
        [(found.records[row], cosine) for row, cosine in zip(others, values, strict=True) if row != own][:k]
        for own, others, values in zip(own_rows, rows.tolist(), cosines.tolist(), strict=True)
    ]
    print("query\trank\tcosine\timage")
    for query, line in zip(asked, near, strict=True):
        for rank, (other, cosine) in enumerate(line, start=1):
            cells = query.path or query.key, str(rank), f"{cosine:.3f}", other.path or other.key
            print("\t".join(map(console.printable, cells)))
    if file:
        contact_sheet.draw(file, asked, [[other for other, _ in line] for line in near], images, embedder.model.bands)
        console.say("sheet", f"{file.path}: a row for each query, which is on the left")
    return [[Neighbour(other.key, cosine) for other, cosine in line] for line in near]


def _find_queries(source: Source, queries: Sequence[Any]) -> list[Record]:
    names = {index: str(query) for index, query in enumerate(queries) if isinstance(query, str | os.PathLike | int)}
    found = {name: Record(name, Path(name)) for name in names.values() if os.path.isfile(name)}
    if missing := set(names.values()) - found.keys():
        for record in source.records():
            for name in missing & {record.key, record.path}:
                found[str(name)] = record
                missing.discard(name)
            if not missing:
                break
    if missing:
        example = source.first[0].key
        raise UserError(f"the query '{min(missing)}' is neither a file nor a key in {source.name}, such as {example}.")
    return [
        found[names[index]] if index in names else Record(f"query {index}", open_source([query]).first[0].content)
        for index, query in enumerate(queries)
    ]


def _embed_queries(embedder: Embedder, asked: list[Record]) -> Tensor:
    skipped = Skipped(max_share=None)
    numbered = [replace(record, key=f"query {index}") for index, record in enumerate(asked)]
    found = embedder.embed(numbered, len(asked), skipped)
    for name, reason in skipped.reasons.items():
        raise UserError(f"the query {name} cannot be read: {reason}.")
    return found.vectors


def _own_rows(asked: list[Record], found: FeatureTable) -> list[int | None]:
    """Where in the source each query is, if it is there. A copy elsewhere is a neighbour worth knowing of."""
    digests = as_digests(record.digest() for record in asked)
    copies = (np.flatnonzero(found.file_digests == digest).tolist() for digest in digests)
    return [
        next((row for row in rows if _is_same(query, found.records[row])), None)
        for query, rows in zip(asked, copies, strict=True)
    ]


def _is_same(one: Record, other: Record) -> bool:
    if isinstance(one.content, Path) and isinstance(other.content, Path):
        return one.content.resolve() == other.content.resolve()
    return one.key == other.key


def _aligned_queries(vectors: Tensor, own_rows: list[int | None], found: FeatureTable, means: Means) -> Tensor:
    """A query from outside the source has no domain, and takes the nearest mean."""
    result = less_nearest_mean(F.normalize(vectors), torch.tensor(list(means.values())))
    for index, row in enumerate(own_rows):
        if row is not None:
            result[index] = found.vectors[row]
    return result
