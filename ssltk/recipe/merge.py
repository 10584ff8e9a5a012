"""The one rule by which `extends` and `key=value` change a recipe."""

from collections.abc import Iterator
from typing import Any

from ssltk.recipe.settings import cleared_by

Table = dict[str, Any]

DEFAULT_NAMES = {"views": "multi_view", "encoder": "timm", "head": "byol", "optimizer": "adamw", "schedule": "cosine"}
COLLECTIONS = ("constraints", "evaluators", "augmentations")


def merge(inherited: Table, changes: Table, path: tuple[str, ...] = ()) -> Table:
    """Lay `changes` over `inherited`, changing neither."""
    merged = {} if renames(inherited, changes, path) else dict(inherited)
    for key, value in changes.items():
        for cleared in cleared_by((*path, key), changed=value != inherited.get(key)):
            merged.pop(cleared, None)
    for key, value in changes.items():
        old = merged.get(key)
        if value is True and path and path[-1] in COLLECTIONS:
            value = {}
        if isinstance(value, dict):
            merged[key] = merge(old if isinstance(old, dict) else {}, value, (*path, key))
        elif value is False and isinstance(inherited.get(key), dict) and not _is_an_augmentation(path):
            merged.pop(key, None)
        else:
            merged[key] = value
    return merged


def leaves(table: Table, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each dotted key and its value. An empty table is a value."""
    for key, value in table.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def renames(inherited: Table, changes: Table, path: tuple[str, ...]) -> bool:
    if len(path) == 1 and path[0] in DEFAULT_NAMES:
        default = DEFAULT_NAMES[path[0]]
    elif len(path) > 1 and path[-2] in COLLECTIONS:
        default = path[-1]
    else:
        return False
    return "name" in changes and changes["name"] != inherited.get("name", default)


def _is_an_augmentation(path: tuple[str, ...]) -> bool:
    # There `false` has to survive, so that it also removes a default augmentation, or one that all views share.
    return path[:1] == ("views",) and path[-1] == "augmentations"
