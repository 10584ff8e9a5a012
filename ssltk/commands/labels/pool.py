"""LABELLED and SOURCE as one pool of images: which have labels, and which of SOURCE's are among those."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ssltk import console
from ssltk.commands.embedder import Embedder, check_finite
from ssltk.commands.labels.table import Kind, LabelTable
from ssltk.commands.settings import Settings
from ssltk.data.records import Record, in_order
from ssltk.data.sources import Source
from ssltk.errors import UserError
from ssltk.inference.features import FeatureTable
from ssltk.tasks.graph import MOST_IMAGES


@dataclass(frozen=True)
class _Part:
    """A source, or a table that names images of SOURCE by their keys, or a table that can be read in both ways."""

    source: Source | None
    table: LabelTable | None = None
    error: UserError | None = None
    """Why it cannot be read as a source."""


@dataclass(frozen=True)
class Labelled:
    """LABELLED, opened. No image has been read."""

    parts: Sequence[_Part]

    @classmethod
    def open(cls, settings: Settings, spec: Any) -> Self:
        items = spec if isinstance(spec, list) and spec and all(map(_is_source, spec)) else [spec]
        tables = [LabelTable.with_keys(item, settings.data) for item in items]
        others = [item for item, table in zip(items, tables, strict=True) if not table]
        if len(others) > 1 and not any(isinstance(item, tuple | dict) for item in others):
            others = [others]
        parts = [_Part(settings.open(item, labelled=True)) for item in others]
        for item, table in zip(items, tables, strict=True):
            if not table:
                continue
            try:
                source = settings.open(item, labelled=True)
            except UserError as error:
                parts.append(_Part(None, table, error))
                continue
            source = source.beside(parts[0].source) if parts and parts[0].source else source
            parts.append(_Part(source, table if table.has_checksums else None))
        return cls(parts)

    @property
    def sources(self) -> list[Source]:
        return [part.source for part in self.parts if part.source]

    @property
    def name(self) -> str:
        tables = [str(part.table.path) for part in self.parts if part.table and not part.source]
        return " + ".join([*(source.name for source in self.sources), *tables])

    def check(self, has_source: bool) -> None:
        """Refuse what can be refused before the model is loaded."""
        for part in self.parts:
            if part.error and not has_source:
                raise part.error
        if len(self.sources) == len(self.parts) and all(source.counted for source in self.sources):
            counts = [source.count() for source in self.sources]
            if not any(each.values for each in counts):
                check_classes({name for each in counts for name in each.classes}, self.name)

    def embed(self, embedder: Embedder, source: FeatureTable | None) -> FeatureTable:
        folders = frozenset(name for each in self.sources for name in each.parts[0].naming.folders)
        tables = []
        for part in self.parts:
            found = part.table.among(source, folders) if part.table and source else None
            if found is not None and part.table:
                console.say("labelled", f"{part.table.path}: {sum(map(has_label, found.records)):,} labels")
            elif part.source:
                found = embedder.embed_source(part.source, "labelled", most_unlabelled=MOST_IMAGES)
            else:
                raise part.error or AssertionError
            tables.append(found)
        return joined(tables) if tables or source is None else source.take([])


@dataclass(frozen=True)
class Pool:
    name: str
    labelled: FeatureTable
    """Without copies that say the same. An image of SOURCE has SOURCE's key."""
    unlabelled: FeatureTable
    """A sample of the other images of LABELLED and SOURCE, which does not depend on their names or their order."""
    source: FeatureTable
    given: np.ndarray
    """For each image of SOURCE, its row in `labelled`, or -1."""

    @classmethod
    def of(cls, name: str, examples: FeatureTable, source: FeatureTable | None) -> Self:
        source = examples.take([]) if source is None else source
        for table in (examples, source):
            check_finite(table)
        labelled = examples.take([row for row, record in enumerate(examples.records) if has_label(record)])
        records = [
            record if place < 0 else _as_in_source(record, source.records[place])
            for record, place in zip(labelled.records, _places(labelled, source), strict=True)
        ]
        firsts: dict[object, int] = {}
        said = zip(labelled.pixel_digests.tolist(), records, strict=True)
        standing_for = [firsts.setdefault((digest, x.classes, x.value), len(firsts)) for digest, x in said]
        given = np.array([*standing_for, -1])[_places(source, labelled)]
        if copies := len(labelled) - len(firsts):
            console.say("note", f"{copies:,} of the labelled images are copies of others, and each counts once")
        labelled = replace(labelled, records=records).take(np.unique(standing_for, return_index=True)[1].tolist())

        digests, rows = np.unique(np.concatenate([source.pixel_digests, examples.pixel_digests]), return_index=True)
        rows = rows[~np.isin(digests, labelled.pixel_digests)][:MOST_IMAGES]
        sample = (
            source.take(rows[rows < len(source)].tolist()),
            examples.take((rows[rows >= len(source)] - len(source)).tolist()),
        )
        unlabelled = joined(sample)
        return cls(name, labelled, unlabelled.take(unlabelled.pixel_digests.argsort().tolist()), source, given)

    @property
    def kind(self) -> Kind:
        records = self.labelled.records
        if any(len(record.classes) > 1 for record in records):
            return "labels"
        return "value" if records and not any(record.classes for record in records) else "label"

    def numbered(self) -> tuple[tuple[str, ...], Tensor]:
        """The classes, and each labelled image's index among them."""
        if valued := [record for record in self.labelled.records if not record.classes]:
            raise UserError(f"{self.name} gives {valued[0].key} a number, and other images a class. Keep to one kind.")
        names = [record.classes[0] for record in self.labelled.records]
        check_classes(set(names), self.name)
        indices = {name: index for index, name in enumerate(in_order(set(names)))}
        return tuple(indices), torch.tensor([indices[name] for name in names])


def has_label(record: Record) -> bool:
    return bool(record.classes) or record.value is not None


def check_classes(classes: set[str], source: str) -> None:
    if len(classes) < 2:
        found = f"only the class '{min(classes)}'" if classes else "no labels"
        raise UserError(
            f"{source} has {found}, and a classifier needs two classes. Put images of each class in a folder of its "
            "own, or give a table with a label column. To find more images like some, use ssltk neighbours."
        )


def joined(tables: Sequence[FeatureTable]) -> FeatureTable:
    if len(tables) == 1:
        return tables[0]
    columns: dict[str, Any] = {}
    for name, first in vars(tables[0]).items():
        if isinstance(first, Tensor | np.ndarray):
            parts = [getattr(table, name) for table in tables]
            columns[name] = torch.cat(parts) if isinstance(first, Tensor) else np.concatenate(parts)
    return replace(tables[0], records=[record for table in tables for record in table.records], **columns)


def _is_source(item: Any) -> bool:
    """Of a list's items. Images, arrays and (image, label) pairs make up one source together."""
    if isinstance(item, tuple):
        return len(item) == 2 and hasattr(item[1], "__len__") and not isinstance(item[1], str) and _is_many(item[0])
    return isinstance(item, str | os.PathLike) or hasattr(item, "columns")


def _is_many(images: Any) -> bool:
    return isinstance(images, list) or getattr(images, "ndim", 0) in (1, 4)


def _as_in_source(record: Record, in_source: Record) -> Record:
    known = {name: getattr(record, name) or getattr(in_source, name) for name in ("domain", "group")}
    return replace(record, key=in_source.key, path=in_source.path, **known)


def _places(table: FeatureTable, other: FeatureTable) -> np.ndarray:
    """For each row, that of the same image in `other`, or -1. Of several copies it is the same file, or the last."""
    digests = other.pixel_digests.tolist()
    counts, last = Counter(digests), {digest: row for row, digest in enumerate(digests)}
    exact = {(x, _name(other.records[row])): row for row, x in enumerate(digests) if counts[x] > 1}
    found = [
        exact.get((digest, _name(record)), last[digest]) if counts[digest] > 1 else last.get(digest, -1)
        for digest, record in zip(table.pixel_digests.tolist(), table.records, strict=True)
    ]
    return np.array(found, np.int64)


def _name(record: Record) -> str:
    return os.path.realpath(record.content) if isinstance(record.content, Path) else record.key
