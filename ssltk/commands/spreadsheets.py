"""The tables that commands write. People open them in spreadsheets, and correct them there."""

import csv
import re
from collections.abc import Iterable, Sequence

from ssltk.commands.outputs import Output


def write_table(output: Output, header: Sequence[str], rows: Iterable[Sequence[str | float]]) -> None:
    with output.writing() as draft, draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(header)
        writer.writerows([as_text(x) if isinstance(x, str) else f"{x:.4f}" for x in row] for row in rows)


def as_text(cell: str) -> str:
    """Put an apostrophe before whatever a spreadsheet would take for a formula. A negative number is harmless."""
    is_formula = re.match(r"[\t\r\n]|\s*[=+\-@]", cell) and not re.fullmatch(r"-\d+(\.\d+)?", cell)
    return f"'{cell}" if is_formula else cell
