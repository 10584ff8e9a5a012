"""Read a label table, as spreadsheets save them."""

import csv
import io
import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from unicodedata import normalize

from ssltk.data.records import Record, clean_name
from ssltk.errors import UserError, unknown

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
COLUMNS = ("path", "label", "labels", "difficult", "domain")
_DELIMITERS = ",;\t"
_HEADER_WITHIN = 50


def read_table(file: Path) -> list[Record]:
    """One record a row. Paths are relative to the table, and `labels` and `difficult` are split at "|"."""
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f'{file} is not UTF-8 text. Save it again as "CSV UTF-8".') from None
    records: dict[str, tuple[int, Record]] = {}
    for line, cells in _rows(file, text):
        if not cells["path"]:
            raise UserError(f"{file}, line {line}: the row has no path. Fill it in, or delete the row.")
        record = _record(file.parent, cells)
        first_line, first = records.setdefault(record.key, (line, record))
        if first != record:
            raise UserError(f"{file}: lines {first_line} and {line} say different things of {record.key}. Keep one.")
    missing = [(line, record) for line, record in records.values() if not os.path.isfile(record.content)]
    if missing:
        line, record = missing[0]
        others = f", nor for {len(missing) - 1:,} more rows" if missing[1:] else ""
        raise UserError(f"{file}, line {line}: there is no file {record.content!s}{others}. Paths start at the table.")
    _refuse_two_spellings(file, [record for _, record in records.values()])
    return [record for _, record in records.values()]


def _rows(file: Path, text: str) -> Iterator[tuple[int, dict[str, str]]]:
    delimiter, skipped, header = _find_header(file, text)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in islice(reader, skipped, None):
            cells = [cell.strip() for cell in row]
            if not any(cells) or _as_header(cells) == header:
                continue
            if any(cells[len(header) :]) or any("\n" in cell for cell in _known(header, cells).values()):
                raise UserError(
                    f"{file}, line {reader.line_num}: the row does not fit the header's {len(header)} columns. "
                    f"Quote a value that holds {delimiter!r}, close every quote, and keep line breaks out of names."
                )
            yield reader.line_num, _known(header, cells)
    except csv.Error as error:
        raise UserError(f"{file}, line {reader.line_num}: {error}.") from None


def _known(header: list[str], cells: list[str]) -> dict[str, str]:
    padded = cells + [""] * len(header)
    return {name: cell for name, cell in zip(header, padded, strict=False) if name in COLUMNS}


def _as_header(row: list[str]) -> list[str]:
    header = [cell.strip().lower() for cell in row]
    while header and not header[-1]:
        header.pop()
    return header


def _find_header(file: Path, text: str) -> tuple[str, int, list[str]]:
    for delimiter in _DELIMITERS:
        rows = csv.reader(io.StringIO(text[:100_000]), delimiter=delimiter, skipinitialspace=True)
        for index, header in enumerate(map(_as_header, islice(rows, _HEADER_WITHIN))):
            if "path" not in header:
                continue
            if twice := [name for name in COLUMNS if header.count(name) > 1]:
                raise UserError(f"{file} has two columns named '{twice[0]}'. Keep one.")
            others = [name for name in header if name and name not in COLUMNS]
            if others and not {"label", "labels", "domain"} & set(header):
                raise UserError(f"{file} has no label, labels or domain: {unknown('column', others[0], COLUMNS)}")
            return delimiter, index + 1, header
    raise UserError(
        f"{file} has no column named 'path' in its first {_HEADER_WITHIN} rows. A label table has a header with path, "
        "and label, labels or domain, separated by commas, semicolons or tabs."
    )


def _record(folder: Path, cells: dict[str, str]) -> Record:
    key = os.path.normpath(cells["path"].replace("\\", "/")).replace(os.sep, "/")
    spellings = (folder / spelling for spelling in (key, normalize("NFC", key), normalize("NFD", key)))
    return Record(
        key,
        folder / key if key.isascii() else next(filter(os.path.exists, spellings), folder / key),
        label=_name(cells.get("label")),
        domain=_name(cells.get("domain")),
        labels=_names(cells["labels"]) if "labels" in cells else None,
        difficult=_names(cells.get("difficult", "")),
    )


def _name(cell: str | None) -> str | None:
    """A column of whole numbers that has gaps is often saved as 1.0, 2.0."""
    return clean_name(re.sub(r"^(\d+)[.,]0+$", r"\1", cell or ""))


def _names(cell: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, map(_name, cell.split("|")))))


def _refuse_two_spellings(file: Path, records: list[Record]) -> None:
    classes = {name for record in records for name in (record.label, *(record.labels or ())) if name}
    for names in (classes, {record.domain for record in records if record.domain}):
        seen: dict[str, str] = {}
        for name in sorted(names):
            # Single letters are left alone: a set of handwritten characters has both "a" and "A".
            twin = seen.setdefault(normalize("NFKC", name).casefold().rstrip("."), name)
            if len(name) > 1 and twin != name:
                raise UserError(f"{file} has both '{twin}' and '{name}'. Spell them alike, or clearly apart.")
