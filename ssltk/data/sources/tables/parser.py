"""From a table's bytes to its header and rows, as spreadsheets and scripts save them."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from ssltk.data import decoder
from ssltk.data.sources.filenames import is_parquet, suffix_of
from ssltk.data.sources.tables import columns
from ssltk.data.sources.tables.image_paths import as_path
from ssltk.errors import UserError

_DELIMITERS = ",;\t| "
_HEADER_WITHIN = 50
_FORMULA_AS_TEXT = re.compile(r"^'(?=\s*[=+\-@])")
"""The apostrophe that keeps a spreadsheet from running a cell, as in the tables that ssltk writes."""


class NoHeader(UserError):
    """Nothing in the table looks like a column of images."""


@dataclass
class Table:
    name: str
    header: list[str]
    """Without a header, the columns' positions."""
    rows: list[tuple[int, list[Any]]]
    """Each row's line, and as many cells as the header has."""
    has_header: bool = True
    notes: list[str] = field(default_factory=list)

    def key_of(self, position: int) -> str:
        """How `data.columns` names a column."""
        return f'"{self.header[position]}"' if self.has_header else str(position)


def read_rows(name: str, content: bytes, named: Mapping[str, str | int], is_image: Callable[[str], object]) -> Table:
    """`is_image` tells whether a cell without an extension names an image, which a header's cell does not."""
    if is_parquet(name):
        from ssltk.data.sources.parquet import rows_of

        return from_objects(name, list(enumerate(rows_of(name, content), 1)))
    from ftfy import guess_bytes

    try:
        text, encoding = guess_bytes(content)
    except UnicodeDecodeError as error:
        raise UserError(f'{name} is damaged ({error}). Save it again as "CSV UTF-8".') from None
    text = text.replace("\ufeff", "").rstrip("\0\x1a")
    if "\0" in text:
        raise UserError(f'{name} is no text in an encoding that ssltk reads. Save it again as "CSV UTF-8".')
    if not text.strip():
        raise NoHeader(f"{name} is empty.")
    if suffix_of(name) in ("jsonl", "ndjson"):
        table = from_objects(name, list(_json_lines(name, text)))
    else:
        table = _from_delimited(name, text, named, is_image)
    if not encoding.startswith("utf"):
        table.notes.append(f"{name} is read as {encoding.removeprefix('sloppy-')}")
    return table


def _json_lines(name: str, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for line, source in enumerate(io.StringIO(text, newline=None), 1):
        if source.strip():
            try:
                row = json.loads(source)
            except (ValueError, RecursionError) as error:
                raise UserError(f"{name}, line {line}: this is not valid JSON ({error}).") from None
            if not isinstance(row, dict):
                raise UserError(f'{name}, line {line}: each line needs an object, as {{"path": "a.jpg", "label": 1}}.')
            yield line, row


def from_objects(name: str, rows: list[tuple[int, dict[str, Any]]]) -> Table:
    header = list(dict.fromkeys(key for _, row in rows for key in row))
    return Table(name, header, [(line, [row.get(key) for key in header]) for line, row in rows])


def _from_delimited(name: str, text: str, named: Mapping[str, str | int], is_image: Callable[[str], object]) -> Table:
    delimiter, skipped, header = _find_start(name, text, named, is_image)
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    rows, repeated = [], header and [cell.lower() for cell in header]
    try:
        for row in islice(reader, skipped, None):
            cells = [_FORMULA_AS_TEXT.sub("", cell) for cell in _trimmed(row)]
            if cells and [cell.lower() for cell in cells] != repeated:
                rows.append((reader.line_num, cells))
    except csv.Error as error:
        raise UserError(f"{name}, line {reader.line_num}: {error}. Close every quote.") from None
    if delimiter == " " and header is None:
        rows = [(line, _with_whole_path(cells)) for line, cells in rows]
    width = len(header) if header else max(len(cells) for _, cells in rows)
    for line, cells in rows:
        if len(cells) > width:
            raise UserError(
                f"{name}, line {line}: the row does not fit the header's {width} columns. "
                f"Quote a value that holds {delimiter!r}, and close every quote."
            )
        cells += [""] * (width - len(cells))
    return Table(name, header or [str(position) for position in range(width)], rows, has_header=bool(header))


def _find_start(
    name: str, text: str, named: Mapping[str, str | int], is_image: Callable[[str], object]
) -> tuple[str, int, list[str] | None]:
    """The delimiter, the number of rows above the first image's, and the header if there is one."""
    tops = {}
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text[:100_000], newline=None), delimiter=delimiter, skipinitialspace=True)
        tops[delimiter] = [_trimmed(row) for row in islice(reader, _HEADER_WITHIN)]
    path = named.get("path")
    usual = {columns.folded(path)} if isinstance(path, str) else set(columns.USUAL_NAMES["path"])
    headers = [
        (delimiter, index, row)
        for delimiter, rows in tops.items()
        for index, row in enumerate(rows)
        if usual & set(map(columns.folded, row)) and not any(map(has_extension, row)) and not _recurs(row, rows, usual)
    ]
    # A title such as "Image list" passes for a header when it is split at spaces, and a row of "a.jpg,image" may too.
    headers = [found for found in headers if found[0] != " "] or [x for x in headers if _rows_fit(tops[" "], x[1])]
    if headers:
        delimiter, index, row = max(headers, key=lambda found: len(found[2]))
        if len(row) > 1 or not any(len(other) > 1 for other in tops[delimiter][index + 1 :]):
            return delimiter, index + 1, row
    for tells in (has_extension, is_image):
        starts = [
            (delimiter, index)
            for delimiter, rows in tops.items()
            for index in islice((at for at, row in enumerate(rows) if any(map(tells, row))), 1)
        ]
        if starts:
            # A path with spaces in it is cut only where nothing else parts the columns.
            delimiter, index = min(starts, key=lambda start: len(tops[start[0]][start[1]]) < 2)
            above = [row for row in tops[delimiter][:index] if row]
            is_header = above and len(above[-1]) >= len(tops[delimiter][index])
            return delimiter, index, above[-1] if is_header else None
    raise NoHeader(
        f"{name} has no column named '{path if isinstance(path, str) else 'path'}' in its first {_HEADER_WITHIN} rows, "
        "and no cell there names an image. Name the column and the images' folder, as in "
        'data.columns = {path = "scan", label = "grade"} and data.root = "images".'
    )


def _recurs(row: list[str], rows: list[list[str]], usual: set[str]) -> bool:
    """Whether its usual name, such as "photo", is a value that other rows have too."""
    named = {(at, cell) for at, cell in enumerate(row) if columns.folded(cell) in usual}
    return any(other != row and len(other) == len(row) and named <= set(enumerate(other)) for other in rows)


def _rows_fit(rows: list[list[str]], header: int) -> bool:
    return all(len(row) in (0, len(rows[header])) for row in rows[header:-1])


def _with_whole_path(cells: list[str]) -> list[str]:
    """In a list such as "my cat.jpg 3", the path reaches up to its extension."""
    end = next((index for index, cell in enumerate(cells) if has_extension(cell)), 0)
    return [" ".join(cells[: end + 1]), *cells[end + 1 :]] if end and not cells[0].isdecimal() else cells


def has_extension(cell: str) -> bool:
    return suffix_of(as_path(cell) if "?" in cell else cell) in decoder.SUFFIXES


def _trimmed(row: list[str]) -> list[str]:
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells
