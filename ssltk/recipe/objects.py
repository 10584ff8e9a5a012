"""Python objects that stand for names in a recipe: an array, a Dataset, a module or a component's class."""

import datetime
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

PREFIX = "object:"
_SCALARS = (str, bool, int, float, os.PathLike, datetime.date, datetime.time, type(None))


@dataclass(frozen=True, eq=False)
class Given:
    """Keeps an object whole, and out of the merge's and the validation's sight."""

    value: Any


def is_plain(value: Any) -> bool:
    """Whether TOML could have given it."""
    if isinstance(value, Mapping):
        return all(map(is_plain, value.values()))
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return isinstance(value, _SCALARS)


def name_of(value: Any) -> str:
    """What a stored recipe says in its place."""
    return PREFIX + (value if isinstance(value, type) else type(value)).__name__
