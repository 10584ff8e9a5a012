"""The table in which people write labels. `select` and `predict` add rows to it, and never change one."""

import csv
import io
import os
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal, Self

from ftfy import guess_bytes

from ssltk import files
from ssltk.commands.spreadsheets import as_text
from ssltk.data.records import Record
from ssltk.data.sources import Files, frames
from ssltk.data.sources.labels import Naming, are_measurements
from ssltk.data.sources.parts import Options
from ssltk.data.sources.tables import columns
from ssltk.data.sources.tables.parser import Table, from_objects, read_rows
from ssltk.data.sources.tables.rows import interpret
from ssltk.errors import UserError
from ssltk.inference.features import FeatureTable
from ssltk.recipe.settings import Data

Kind = Literal["label", "labels", "value"]
"""One class an image, several, or a number. It is also the name of the column that holds them."""
KINDS: tuple[Kind, ...] = ("label", "labels", "value")
Cells = Mapping[str, str]
"""A row, by its columns' names."""


def header_for(kind: Kind) -> list[str]:
    """Two sets may share keys, so the path and the checksum say which image is meant."""
    return ["key", "guess", "confidence", kind, "path", "checksum"]


def checksum_of(images: FeatureTable, row: int) -> str:
    """The letter keeps a spreadsheet from taking it for a number."""
    return f"x{int(images.file_digests[row]) % 2**64:016x}"


def paths_from(table: Path, records: Sequence[Record]) -> list[str]:
    """How the table's own folder leads to each image."""
    home = os.path.realpath(table.parent)
    folder = cache(lambda path: os.path.relpath(os.path.realpath(path), home))
    return [
        Path(folder(x.content.parent), x.content.name).as_posix() if isinstance(x.content, Path) else x.path or ""
        for x in records
    ]


@dataclass(frozen=True)
class LabelTable:
    path: Path
    table: Table
    data: Data
    content: bytes = b""

    @classmethod
    def new(cls, path: Path, kind: Kind, data: Data) -> Self:
        return cls(path, Table(str(path), header_for(kind), []), data)

    @classmethod
    def read(cls, path: Path, data: Data) -> Self:
        try:
            content = path.read_bytes()
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}.") from None
        # A table that ssltk wrote has columns of its own, whatever those of SOURCE are called.
        named = {} if b"key" in content.replace(b"\0", b"")[:1000] else data.columns
        return cls(path, read_rows(str(path), content, named, lambda cell: False), data, content)

    @classmethod
    def with_keys(cls, spec: Any, data: Data) -> Self | None:
        """If `spec` is a CSV file or a DataFrame that has a column `key`."""
        if frames.is_frame(spec) and "key" in spec.columns and len(spec):
            return cls(Path("DataFrame"), from_objects("DataFrame", list(enumerate(frames.rows_of(spec), 1))), data)
        if not isinstance(spec, str | os.PathLike) or Path(spec).suffix.lower() != ".csv" or not os.path.isfile(spec):
            return None
        try:
            found = cls.read(Path(spec), data)
        except UserError:  # It is opened as any other source is, which says what is wrong.
            return None
        return found if "key" in found.table.header else None

    @property
    def has_checksums(self) -> bool:
        return "checksum" in self.table.header

    @property
    def kind(self) -> Kind:
        for kind in sorted(KINDS, key=lambda kind: kind not in self.data.columns):
            if self._position(kind) is not None:
                return kind
        raise UserError(f"{self.path} has no column 'label'. Add one, or name it in data.columns.label.")

    @property
    def label_column(self) -> int:
        return self._position(self.kind) or 0

    @property
    def labels(self) -> list[str]:
        return self._cells(self.label_column)

    @property
    def separator(self) -> str:
        for line in guess_bytes(self.content)[0].replace("\ufeff", "").splitlines():
            for separator in ",;\t|":
                cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
                if cells[: len(self.table.header)] == self.table.header:
                    return separator
        return ","

    def listed(self, images: FeatureTable) -> set[int]:
        """The rows of `images` that it has, or whose names it has."""
        return {place for place in (*self._named(images), *self._places(images)) if place is not None}

    def pending(self, images: FeatureTable) -> dict[int, int]:
        """For each of its rows that has no label yet, the row of `images`."""
        rows = enumerate(zip(self._places(images), self.labels, strict=True))
        return {row: place for row, (place, label) in rows if place is not None and not label}

    def among(self, images: FeatureTable, folders: frozenset[str]) -> FeatureTable | None:
        """Its images, with its labels, if all that have one are there. `folders` are classes that a cell may name."""
        if not self.table.rows:
            return images.take([])
        present = {role: name for role, name in self.data.columns.items() if self._has(name)}
        rows, _ = interpret(self.table, Options(columns={**present, "path": "key"}), lambda cell: True)
        places = dict(zip((line for line, _ in self.table.rows), self._places(images), strict=True))
        if any(places[row.line] is None and row.record.is_annotated for row in rows):
            return None
        placed = [(place, row.record) for row in rows if (place := places[row.line]) is not None]
        part = Files.of(str(self.path), [record for _, record in placed])
        stored = [part.stored.classes if part.stored else Counter()]
        are_values = self.data.spelling != "exact" and are_measurements(stored)
        naming = Naming(self.data.spelling, self.data.minus_one, lambda: stored, folders, are_values)
        found = images.take([place for place, _ in placed])
        named = zip(found.records, replace(part, naming=naming).records(), strict=True)
        return replace(found, records=[replace(said, key=x.key, content=x.content, shard=x.shard) for x, said in named])

    def add(self, images: FeatureTable, rows: Mapping[int, Cells]) -> Self:
        """Write some rows of `images` after those that it has, with its own columns, separator and encoding."""
        with files.replacing(self.path.resolve(), lambda path: path.read_bytes() == self.content) as draft:
            draft.write_bytes(self.grown(images, rows))
            if self.content:
                shutil.copymode(self.path, draft)
        return self.read(self.path, self.data)

    def grown(self, images: FeatureTable, rows: Mapping[int, Cells]) -> bytes:
        text, encoding = guess_bytes(self.content)
        added, ending = io.StringIO(), "\n" if text and "\r" not in text else "\r\n"
        writer = csv.writer(added, delimiter=self.separator, lineterminator=ending)
        if not text:
            writer.writerow(self.table.header)
        elif not text.endswith(("\n", "\r")):
            writer.writerow([])
        records, names = [images.records[row] for row in rows], list(self.table.header)
        if "key" not in names:  # Its paths begin where those of its other rows do.
            by_key = set(images.keys) & set(self._cells(self._name_column))
            names[self._name_column] = "key" if by_key or not isinstance(images.records[0].content, Path) else "path"
        for (row, cells), record, path in zip(rows.items(), records, paths_from(self.path, records), strict=True):
            cells = {"key": record.key, "path": path, "checksum": checksum_of(images, row), **cells}
            writer.writerow([as_text(cells.get(name, "")) for name in names])
        try:
            return (text + added.getvalue()).encode(encoding)
        except UnicodeEncodeError:
            return (text + added.getvalue()).encode("utf-8", "backslashreplace")

    def _named(self, images: FeatureTable) -> list[int | None]:
        paths = [] if "key" in self.table.header else paths_from(self.path, images.records)
        rows = {name: row for names in (images.keys, paths) for row, name in enumerate(names)}
        return [rows.get(name.replace("\\", "/"), rows.get(name)) for name in self._cells(self._name_column)]

    def _places(self, images: FeatureTable) -> list[int | None]:
        """Each of its rows' place among the images: by its name, unless its checksum is another image's."""
        if not self.has_checksums:
            return self._named(images)
        by_checksum = {checksum_of(images, row): row for row in reversed(range(len(images)))}
        return [
            place if place is not None and checksum in ("", checksum_of(images, place)) else by_checksum.get(checksum)
            for place, checksum in zip(
                self._named(images), self._cells(self.table.header.index("checksum")), strict=True
            )
        ]

    @property
    def _name_column(self) -> int:
        return self.table.header.index("key") if "key" in self.table.header else self._position("path") or 0

    def _position(self, role: str) -> int | None:
        if self._has(name := self.data.columns.get(role, "")):
            return columns.position_of(self.table.name, self.table.header, name)
        return next(iter(columns.candidates(role, self.table.header)), None)

    def _has(self, name: str | int) -> bool:
        if isinstance(name, int):
            return "key" not in self.table.header
        return bool(name) and columns.folded(name) in map(columns.folded, self.table.header)

    def _cells(self, position: int) -> list[str]:
        return ["" if cells[position] is None else str(cells[position]) for _, cells in self.table.rows]
