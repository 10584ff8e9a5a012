"""Several labels in one cell, as people, labelling tools and competitions write them."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ssltk.data.records import clean_name
from ssltk.data.sources.labels import is_number

_LIST = re.compile(r'\s*(?:\{\s*"choices"\s*:\s*)?(\[([^\[\]]*)\])\s*\}?\s*')
"""As JSON, Python and NumPy print one, and as Label Studio writes several choices."""


def several(value: object, separator: str = "|") -> tuple[str, ...]:
    """The names in a list, or in a text with a separator between them."""
    items = value if isinstance(value, list | tuple) else value.split(separator) if isinstance(value, str) else []
    return tuple(dict.fromkeys(filter(None, map(clean_name, items))))


def as_list(cell: object) -> list[Any] | None:
    """The list that a cell holds, or that it spells."""
    if not isinstance(cell, str):
        cell = getattr(cell, "tolist", lambda: cell)()
        return list(cell) if isinstance(cell, list | tuple) else None
    if not (match := _LIST.fullmatch(cell)):
        return None
    with suppress(ValueError):
        return list(json.loads(match[1]))
    if quoted := re.findall(r"""(['"])(.*?)\1""", match[2]):
        return [name for _, name in quoted]
    return [x.strip() for x in match[2].split("," if "," in match[2] else None)]


def separator_in(cells: Iterable[object], loosely: bool = False) -> str | None:
    """What parts the cells into names that also stand alone, which the words of "sea lion" do not.

    `loosely`, it is enough that there are fewer names than combinations, as with fresh and rotten apples and pears.
    """
    whole = {name for cell in cells if isinstance(cell, str) and (name := clean_name(cell))}
    for separator in "|" if any("|" in x for x in whole) else ";, ":
        joined = [several(x, separator) for x in whole if separator in x and (loosely or not is_number(x))]
        if 2 * sum(len(names) > 1 and whole.issuperset(names) for names in joined) > len(joined):
            return separator
        if joined and loosely and len({name for x in whole for name in several(x, separator)}) < len(whole):
            return separator
    return None


def are_flags(cells: Sequence[Any]) -> bool:
    """Whether the lists have a 0 or a 1 for each class, and not the numbers of their classes."""
    lists = [cell for cell in cells if isinstance(cell, list)]
    if len(set(map(len, lists))) != 1 or len(lists[0]) < 2:
        return False
    return all(item in (0, 1, "0", "1", "0.", "1.") for cell in lists for item in cell)


def marked(cells: Mapping[str, Any]) -> dict[str, Any]:
    """A row's cells, with the numbers of the classes in place of their flags."""
    flags = {role: cell for role, cell in cells.items() if role in ("label", "labels") and isinstance(cell, list)}
    return {**cells, **{role: [at for at, x in enumerate(cell) if float(x)] for role, cell in flags.items()}}
