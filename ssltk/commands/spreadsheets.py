"""The tables that `predict` writes. People open them in spreadsheets, and correct them there."""

import csv
import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from ssltk import files
from ssltk.commands.cache import Cache
from ssltk.commands.outputs import checked_output
from ssltk.errors import UserError


@dataclass(frozen=True)
class Spreadsheet:
    """A CSV file whose last column is a confidence. For packed shards, each image's original path follows it."""

    file: Path
    header: tuple[str, ...]

    def check_writable(self) -> None:
        checked_output(self.file, ".csv", self._is_ours)

    def write(self, rows: Iterable[Sequence[str | float]], with_paths: bool) -> None:
        with files.replacing(self.file, self._is_ours) as draft:
            with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream:
                writer = csv.writer(stream)
                writer.writerow([*self.header, "path"] if with_paths else self.header)
                writer.writerows([as_text(x) if isinstance(x, str) else f"{x:.4f}" for x in row] for row in rows)
            digest = _digest(draft)
        with closing(Cache()) as cache:
            cache.put({self._key(): digest})

    def _is_ours(self, file: Path) -> bool:
        """A table that somebody has corrected is theirs. The cache remembers what was written here."""
        if not self._has_our_form(file):
            return False
        with closing(Cache()) as cache:
            written = cache.get([self._key()]).get(self._key())
        if written and written != _digest(file):
            raise UserError(f"{file} has been edited since it was written. Name another file, or move it away.")
        return True

    def _has_our_form(self, file: Path) -> bool:
        last = len(self.header) - 1
        try:
            with file.open(encoding="utf-8", newline="") as stream:
                rows = csv.reader(stream)
                if tuple(next(rows, ())) not in (self.header, (*self.header, "path")):
                    return False
                return all(len(row) > last and re.fullmatch(r"[01]\.\d{4}", row[last]) for row in rows)
        except (OSError, UnicodeDecodeError, csv.Error):
            return False

    def _key(self) -> bytes:
        return b"written " + os.fsencode(os.path.realpath(self.file))


def as_text(cell: str) -> str:
    """Put an apostrophe before whatever a spreadsheet would take for a formula. A negative number is harmless."""
    is_formula = re.match(r"[\t\r\n]|\s*[=+\-@]", cell) and not re.fullmatch(r"-\d+(\.\d+)?", cell)
    return f"'{cell}" if is_formula else cell


def _digest(file: Path) -> bytes:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()
