"""Decide what each column of a table is for."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import partial

from ssltk.data.records import clean_name
from ssltk.data.sources import splits
from ssltk.data.sources.labels import is_number, normalised
from ssltk.data.sources.parts import Options
from ssltk.data.sources.tables import columns, label_lists
from ssltk.data.sources.tables.parser import NoHeader, Table, has_extension
from ssltk.errors import UserError

_YES, _NO = ("1", "true"), ("0", "false", None)
_TRIED_ROWS = 20
_EDGE_ROWS = 5
_REMARK = re.compile(r"#|```|(grand |sub)?(totals?|sum|count|mean|average|end)\b", re.IGNORECASE)


class NoLabels(UserError):
    """The table has more than paths, but none of it is known to be a label."""


def assign(
    table: Table, options: Options, is_image: Callable[[str], object]
) -> tuple[Table, dict[str, int], list[int]]:
    """The table without its stray rows, each role's position, and the positions of the columns that are classes."""
    named = _named_columns(table, options)
    listed = str(named.get("labels", "")).split("|")
    classes = [columns.position_of(table.name, table.header, name) for name in listed] if listed[1:] else []
    options = replace(options, columns=named | {"labels": "", "label": ""} if classes else named)
    found = _roles(table, options, is_image)
    table = _without_stray_rows(table, found["path"], is_image)
    if "value" in found and "value" not in named and not _is_numeric(table, found["value"]):
        del found["value"]
    if "group" in found and "group" not in named and not _could_be_groups(table, found):
        del found["group"]
    if options.layout != "flat" and "label" not in named:
        columns.refuse_rivals(table.name, table.header, found, alike=partial(_say_the_same, table))
    if not found.keys() & {"label", "labels", "value"} and "label" not in options.columns:
        classes = _class_columns(table, found, options)
        if not classes and not found.keys() & {"domain", "mask"}:
            _take_the_only_label(table, found, options)
    return table, found, classes


def _could_be_groups(table: Table, found: dict[str, int]) -> bool:
    """A column of that name may also hold a study's two arms, or the families of the classes."""
    group, label = found["group"], found.get("label")
    divides_a_class = label is None or _distinct(table, label, group) > _distinct(table, label)
    return _distinct(table, group) > 2 and divides_a_class


def _named_columns(table: Table, options: Options) -> dict[str, str | int]:
    """A table that ssltk wrote has columns of its own, whatever those of the source that it is about are called."""
    if table.header[:1] != ["key"]:
        return dict(options.columns)
    present = {"", *map(columns.folded, table.header)}
    return {
        role: name
        for role, name in options.columns.items()
        if role not in columns.ROLES or columns.folded(str(name).partition("|")[0]) in present or isinstance(name, int)
    }


def _roles(table: Table, options: Options, is_image: Callable[[str], object]) -> dict[str, int]:
    def names_images(at: int) -> bool:
        return any(has_extension(str(cells[at])) for _, cells in table.rows)

    found = columns.assign(table.name, table.header, {"path": "", **options.columns}, names_images)
    if "split" not in options.columns:
        usual = found.pop("split", None)
        if (split := _split_column(table, usual, found.values())) is not None:
            found["split"] = split
    if "path" not in found:
        found["path"] = _path_column(table, found.values(), is_image)
    return found


def _split_column(table: Table, usual: int | None, taken: Collection[int]) -> int | None:
    """Told by its values too: a `fold` of train and test is one, and a `set` of A and B is not."""
    if usual is not None and columns.folded(table.header[usual]) == "split":
        return usual
    for at in range(len(table.header)):
        values = {str(row[at]) for _, row in table.rows if row[at]} if at not in taken else set()
        roles = {splits.role_of(value) for value in values} if len(values) < 10 else set()
        if "train" in roles and (at == usual or (None not in roles and len(roles) > 1)):
            return at
    return None


def _path_column(table: Table, taken: Collection[int], is_image: Callable[[str], object]) -> int:
    """The first that names images which exist, trying those with the usual names first."""
    usual = [at for at in columns.candidates("path", table.header) if at not in taken]
    free = [at for at in dict.fromkeys([*usual, *range(len(table.header))]) if at not in taken]
    cells = {at: [str(row[at]) for _, row in table.rows[:_TRIED_ROWS]] for at in free}
    # Row numbers may happen to be the names of files too, so they come last.
    for at in sorted(free, key=lambda at: all(map(str.isdecimal, cells[at]))):
        if 2 * sum(1 for cell in cells[at] if is_image(cell)) >= len(cells[at]):
            return at
    # The images are missing, and the message about that should name the likeliest column's.
    if likely := [at for at in free if any(map(has_extension, cells[at]))] or usual:
        return likely[0]
    raise NoHeader(
        f"{table.name} has no column named 'path', and none of {', '.join(table.header)} names images. "
        'Name it, as in data.columns = {path = "scan"}, and the images\' folder in data.root.'
    )


def _without_stray_rows(table: Table, path: int, is_image: Callable[[str], object]) -> Table:
    """Units under the header, totals and remarks name no image. A row that may name a missing one is kept."""
    cells = ["" if row[path] is None else str(row[path]) for _, row in table.rows]
    names_are_whole = 2 * sum(map(has_extension, cells)) > len(cells)

    def is_stray(index: int, cell: str) -> bool:
        if not cell:
            return index == 0 and len(cells) > 1
        at_edge = index == 0 or index >= len(cells) - _EDGE_ROWS
        is_alone = len(table.header) > 1 and " " in cell and not any(table.rows[index][1][1:])
        unlike_others = at_edge and (is_alone or (names_are_whole and not re.search(r"[/\\]|\.\w+$", cell)))
        return bool(unlike_others or _REMARK.match(cell)) and not has_extension(cell) and not is_image(cell)

    stray = {table.rows[index][0] for index, cell in enumerate(cells) if is_stray(index, cell)}
    if not stray:
        return table
    note = f"ignored lines: {', '.join(map(str, sorted(stray)[:8]))}" + (", ..." if len(stray) > 8 else "")
    return replace(table, rows=[row for row in table.rows if row[0] not in stray], notes=[*table.notes, note])


def _class_columns(table: Table, found: dict[str, int], options: Options) -> list[int]:
    """The columns of 0 and 1, if they are all that is left or if each row marks exactly one of them."""
    left = _unused(table, found)
    flags = [at for at in left if all(_flag(cells[at]) in _YES + _NO for _, cells in table.rows)]
    flags = [at for at in flags if any(_flag(cells[at]) for _, cells in table.rows)]
    if len(flags) < 2:
        return []
    one_hot = all(sum(is_marked(cells[at]) for at in flags) == 1 for _, cells in table.rows)
    rivals = [at for at in left if at not in flags and 1 < _distinct(table, at) <= len(table.rows) / 2]
    if one_hot and rivals and options.layout != "flat":
        marked, other = "|".join(table.header[at] for at in flags), table.header[rivals[0]]
        raise NoLabels(
            f"cannot tell whether the label in {table.name} is {other}, or the columns of 0 and 1. "
            f'Set data.columns to {{label = "{other}"}} or to {{labels = "{marked}"}}.'
        )
    return flags if one_hot or flags == left else []


def _take_the_only_label(table: Table, found: dict[str, int], options: Options) -> None:
    """A list without a header has its label beside the path. Any other guess could make a caption or an age one."""
    left = _unused(table, found)
    if not left or options.layout == "flat" or "path" in options.columns:
        return
    if not table.has_header:
        left = [at for at in left if not _numbers_the_rows(table, at)]
        if not left:
            return
        if len(left) == 1:
            found["label"] = left[0]
            return
    names = [table.header[at] for at in left]
    guesses = [
        guess for name in names for guess in get_close_matches(name.lower(), ("label", "domain"), n=1, cutoff=0.75)
    ]
    if "split" in found and not guesses:
        return
    listing = [at for at in left if label_lists.separator_in(cells[at] for _, cells in table.rows)]
    role, example = ("labels" if listing else "label"), table.key_of((listing or left)[0])
    raise NoLabels(
        f"cannot tell which column of {table.name} is the label: it has {', '.join(names[:12])}."
        + (f" Did you mean '{guesses[0]}'?" if guesses else "")
        + f' Name it, as in data.columns = {{{role} = {example}}}, or set label = "" for none.'
    )


def _unused(table: Table, found: dict[str, int]) -> Sequence[int]:
    """Without the empty columns, and the one in which pandas numbers the rows."""
    return [
        at
        for at, name in enumerate(table.header)
        if at not in found.values()
        and name not in ("", "Unnamed: 0")
        and any(cells[at] not in (None, "") for _, cells in table.rows)
    ]


def _numbers_the_rows(table: Table, position: int) -> bool:
    cells = [str(row[position]) for _, row in table.rows]
    return len(cells) > 3 and any(cells == [str(first + index) for index in range(len(cells))] for first in (0, 1))


def _is_numeric(table: Table, position: int) -> bool:
    return all(is_number(_flag(cells[position]) or 0) for _, cells in table.rows)


def _distinct(table: Table, *positions: int) -> int:
    return len({tuple(str(cells[at]) for at in positions) for _, cells in table.rows})


def _say_the_same(table: Table, first: int, second: int) -> bool:
    """As a class's name and its number do. A column with one value throughout says nothing."""
    count = _distinct(table, second)
    return count == 1 or count == _distinct(table, first) == _distinct(table, first, second)


def is_marked(cell: object) -> bool:
    return _flag(cell) in _YES


def _flag(cell: object) -> str | None:
    name = clean_name(cell)
    return name and normalised(name)
