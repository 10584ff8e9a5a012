"""A table's rows as records, by the roles of its columns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from ssltk.data.records import Record, clean_name
from ssltk.data.sources import splits
from ssltk.data.sources.labels import normalised
from ssltk.data.sources.parts import Options
from ssltk.data.sources.tables import columns, label_lists, roles
from ssltk.data.sources.tables.image_paths import as_path
from ssltk.data.sources.tables.parser import Table
from ssltk.errors import UserError


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    record: Record
    """Its key is the path as the table gives it."""
    split: str | None = None
    mask: str | None = None
    is_url: bool = False


def interpret(table: Table, options: Options, is_image: Callable[[str], object]) -> tuple[list[Row], list[str]]:
    """The rows, and notes on the columns."""
    table, found, classes = roles.assign(table, options, is_image)
    for line, cells in table.rows:
        if any(isinstance(cells[at], str) and "\n" in cells[at] for at in found.values()):
            raise UserError(
                f"{table.name}, line {line}: a name runs over several lines. "
                "Keep line breaks out of names, and close every quote."
            )
    table, split_notes = _with_lists(table, found, options.columns)
    marked = [[table.header[at] for at in classes if roles.is_marked(cells[at])] for _, cells in table.rows]
    several = any(len(names) > 1 for names in marked)
    rows = []
    for (line, cells), names in zip(table.rows, marked, strict=True):
        by_role = {role: cells[position] for role, position in found.items()}
        if by_role["path"] in (None, ""):
            raise UserError(f"{table.name}, line {line}: the row has no path. Fill it in, or delete the row.")
        if classes:
            by_role["label"] = names if several else next(iter(names), None)
        mask = clean_name(by_role.pop("mask", None))
        record = columns.record_of(as_path(by_role["path"]), b"", by_role, f"{table.name}, line {line}")
        split = splits.name_in(by_role["split"]) if "split" in by_role else None
        mask = as_path(mask) if mask and normalised(mask) else None
        rows.append(Row(line, replace(record, shard=None), split, mask, "://" in str(by_role["path"])))
    if len(found.keys() & {"label", "labels"}) == 1:
        rows = _with_single_labels(rows)
    notes = [f"a column for each of {len(classes):,} classes"] if classes else []
    return rows, table.notes + notes + split_notes + columns.describe(table.header, found, classes)


def _with_lists(table: Table, found: Mapping[str, int], named: Mapping[str, object]) -> tuple[Table, list[str]]:
    """With a list in each cell that names several labels, and a note on what parted them."""
    role = "labels" if "labels" in found else "label"
    if role not in found:
        return table, []
    at, notes = found[role], []
    cells = [row[at] for _, row in table.rows]
    lists = list(map(label_lists.as_list, cells))
    if label_lists.are_flags(lists):
        lists = [label_lists.marked({role: flags})[role] for flags in lists]
    elif not any(lists) and (separator := label_lists.separator_in(cells, loosely=role == "labels")):
        if separator != "|" and role == "label" and role in named:
            return table, []
        if separator != "|" and role not in named and (role == "label" or not label_lists.separator_in(cells)):
            example, key = next(x for x in cells if separator in str(x)), table.key_of(at)
            raise UserError(
                f"cannot tell whether '{example}' in {table.name} is one label or several. Set data.columns to "
                f'{{label = {key}}} for one, or to {{labels = {key}}} for several, as if "|" stood between them.'
            )
        lists = [list(label_lists.several(x, separator)) if isinstance(x, str) else None for x in cells]
        notes = [f"'{separator}' parts the labels in {table.header[at]}"] * (separator != "|")
    elif any(lists):  # Label Studio writes a single choice bare.
        lists = [[cell] if names is None and cell else names for names, cell in zip(lists, cells, strict=True)]
    rows = [
        (line, row if names is None else [*row[:at], names, *row[at + 1 :]])
        for (line, row), names in zip(table.rows, lists, strict=True)
    ]
    return replace(table, rows=rows), notes


def _with_single_labels(rows: list[Row]) -> list[Row]:
    """A column named `labels` often has only one in each row, which every evaluator can then use."""
    if any(len(row.record.classes) > 1 for row in rows) or all(row.record.labels is None for row in rows):
        return rows
    return [replace(row, record=replace(row.record, label=next(iter(row.record.classes), None))) for row in rows]
