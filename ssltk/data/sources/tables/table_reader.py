"""A label table: one row an image, with its path or its id."""

import os
import posixpath
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any
from unicodedata import normalize

from ssltk.data.records import Record
from ssltk.data.sources import numpy_files, splits
from ssltk.data.sources.filenames import suffix_of
from ssltk.data.sources.indexed import Files
from ssltk.data.sources.labels import normalised
from ssltk.data.sources.parts import Options
from ssltk.data.sources.tables import image_paths
from ssltk.data.sources.tables.parser import NoHeader, Table, from_objects, read_rows
from ssltk.data.sources.tables.roles import NoLabels
from ssltk.data.sources.tables.rows import Row, interpret
from ssltk.errors import UserError

SUFFIXES = ("csv", "tsv", "tab", "txt", "jsonl", "ndjson")


@dataclass
class Labelled:
    """What the tables among a folder's images say of them, by their paths in it."""

    rows: dict[str, Record] = field(default_factory=dict)
    in_other_splits: set[str] = field(default_factory=set)
    chosen: splits.Chosen | None = None
    files: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def has_labels(self) -> bool:
        return any(row.classes for row in self.rows.values())

    @property
    def is_used(self) -> bool:
        return any(row.is_annotated or row.domain or row.group for row in self.rows.values())


def open_table(file: Path, options: Options) -> Files:
    try:
        content = file.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}.") from None
    return _open(file, partial(read_rows, str(file), content, options.columns), options)


def open_frame(rows: list[dict[str, Any]], options: Options) -> Files:
    """As a table in the working folder."""
    if not rows:
        raise UserError("the DataFrame has no rows.")
    return _open(Path("DataFrame"), lambda is_image: from_objects("DataFrame", list(enumerate(rows, 1))), options)


def _open(file: Path, read: Callable[[Callable[[str], bool]], Table], options: Options) -> Files:
    """Paths start at `data.root` or else at the table, or in the folder beside it that has the images."""
    disk = image_paths.Disk(Path(options.root) if options.root else file.parent)
    if not os.path.isdir(disk.root):
        raise UserError(f"data.root: there is no folder {disk.root}.")
    table = read(disk.has)
    rows, notes = interpret(table, options, disk.has)
    chosen = _choose_split(table.name, rows, options)
    if not chosen:
        splits.refuse_named(table.name, options)
    taken = [row for row in rows if not chosen or row.split in chosen.taken]
    paths = [row.record.key for row in taken]
    matches, folders = image_paths.locate(file, disk, paths, [row.split or "" for row in taken])
    if folders:
        notes.append(f"images from {', '.join(str(disk.root / name) for name in folders[:2])}" + _more(folders, 2))
    masks = _masks(file, disk, taken, {path for found in matches for path in found})
    real_folder = cache(lambda folder: os.path.realpath(disk.root / folder))
    home = real_folder("")
    placed = []
    for row, path in zip(taken, _one_each(table.name, taken, matches, disk.root), strict=True):
        real = os.path.join(real_folder(posixpath.dirname(path)), posixpath.basename(path))
        key = Path(os.path.relpath(real, home)).as_posix() if os.path.isabs(path) else path
        record = replace(row.record, key=key, content=disk.root / path, mask=masks.get(row.line))
        placed.append((real, replace(row, record=record)))
    records = list(_without_repeats(table.name, placed).values())
    _refuse_two_spellings(table.name, records)
    of_arrays = any(suffix_of(str(record.content)) == "npy" for record in records)
    part = Files.of(str(file), records, notes=notes, load=numpy_files.load_image if of_arrays else None)
    return chosen.noted_on(part) if chosen else part


def read_metadata(where: str, tables: Mapping[str, bytes], images: Iterable[str], options: Options) -> Labelled:
    """The tables that lie among a folder's images. One that says nothing of labels, as of captions, is passed over."""
    labelled, names = Labelled(), image_paths.Names(images)
    for path, content in tables.items():
        name, folder = f"{where}/{path}", posixpath.dirname(path)
        find = partial(_find_from, folder, names)
        try:
            rows, notes = interpret(read_rows(name, content, options.columns, find), options, find)
        except (NoHeader, NoLabels):
            continue
        matches = [find(row.record.key) for row in rows]
        if not any(matches):
            continue
        placed = list(zip(_one_each(name, rows, matches, Path(where, folder)), rows, strict=True))
        with_masks = [replace(row, record=Record(row.mask, b"")) for row in rows if row.mask]
        found = _one_each(name, with_masks, [find(row.record.key) for row in with_masks], Path(where, folder))
        masks = {row.line: Path(mask) for row, mask in zip(with_masks, found, strict=True)}
        placed = [(image, replace(row, record=replace(row.record, mask=masks.get(row.line)))) for image, row in placed]
        if chosen := _choose_split(name, rows, options):
            labelled.chosen = chosen
            labelled.in_other_splits |= {image for image, row in placed if row.split not in chosen.taken}
        labelled.rows |= _without_repeats(name, placed)
        labelled.files.append(path)
        labelled.notes += [f"labels from {posixpath.basename(path)}", *notes]
    _refuse_two_spellings(where, list(labelled.rows.values()))
    return labelled


def _masks(file: Path, disk: image_paths.Disk, rows: Sequence[Row], images: set[str]) -> dict[int, Path]:
    """By line. They are looked for as the images are."""
    rows = [replace(row, record=Record(row.mask, b"")) for row in rows if row.mask]
    matches, _ = image_paths.locate(file, disk, [row.record.key for row in rows], [row.split or "" for row in rows])
    paths = _one_each(str(file), rows, [[x for x in found if x not in images] for found in matches], disk.root)
    return {row.line: disk.root / path for row, path in zip(rows, paths, strict=True)}


def _find_from(folder: str, names: image_paths.Names, cell: str) -> list[str]:
    return names.find(image_paths.as_path(posixpath.join(folder, cell)))


def _choose_split(name: str, rows: Sequence[Row], options: Options) -> splits.Chosen | None:
    found = {row.split for row in rows if row.split is not None}
    return splits.choose(name, found, options) if found else None


def _one_each(name: str, rows: Sequence[Row], matches: Sequence[list[str]], root: Path) -> list[str]:
    missing = [row for row, found in zip(rows, matches, strict=True) if not found]
    if missing and missing[0].is_url:
        raise UserError(
            f"{name}, line {missing[0].line}: the image is at a URL. "
            "Download the images, and name their folder in data.root."
        )
    if missing:
        others = f", nor for {len(missing) - 1:,} more rows" if missing[1:] else ""
        raise UserError(
            f"{name}, line {missing[0].line}: there is no file {root / missing[0].record.key}{others}. "
            "Paths start at the table, unless data.root names another folder."
        )
    for row, found in zip(rows, matches, strict=True):
        if len(found) > 1:
            raise UserError(f"{name}, line {row.line}: that may be {found[0]} or {found[1]}. Give the whole name.")
    return [found[0] for found in matches]


def _without_repeats(name: str, placed: Iterable[tuple[str, Row]]) -> dict[str, Record]:
    """One record for each file, however many rows name it and however they spell its path."""

    def meaning(record: Record) -> list[object]:
        names = (record.label, record.domain, *(record.labels or ()), "", *record.difficult)
        return [*(name and normalised(name) for name in names), record.group, record.value, record.mask]

    firsts: dict[str, Row] = {}
    for file, row in placed:
        first = firsts.setdefault(file, row)
        if first is not row and meaning(first.record) != meaning(row.record):
            raise UserError(
                f"{name}: lines {first.line} and {row.line} say different things of {first.record.key}. "
                'Keep one, or put several labels in one cell of a `labels` column, with "|" between them.'
            )
    return {file: row.record for file, row in firsts.items()}


def _refuse_two_spellings(name: str, records: Sequence[Record]) -> None:
    classes = {label for record in records for label in record.classes}
    for names in (classes, {record.domain for record in records if record.domain}):
        seen: dict[str, str] = {}
        for spelling in sorted(set(filter(None, map(normalised, names)))):
            # Single letters are left alone: a set of handwritten characters has both "a" and "A".
            twin = seen.setdefault(normalize("NFKC", spelling).casefold().rstrip("."), spelling)
            if len(spelling) > 1 and twin != spelling:
                raise UserError(f"{name} has both '{twin}' and '{spelling}'. Spell them alike, or clearly apart.")


def _more(items: Sequence[str], shown: int) -> str:
    return f" and {len(items) - shown:,} more folders" if len(items) > shown else ""
