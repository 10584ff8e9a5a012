"""Compare resolved recipes."""

from typing import Any

from ssltk.recipe.marks import Mark
from ssltk.recipe.merge import Table, leaves
from ssltk.recipe.settings import marks_of


def differences(old: Table, new: Table, *, training_only: bool = False) -> dict[str, tuple[Any, Any]]:
    """Each key that differs, with both values. Logging and worker settings never count."""
    before, after = significant(old, training_only=training_only), significant(new, training_only=training_only)
    pairs = {key: (before.get(key), after.get(key)) for key in sorted(before | after)}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def significant(table: Table, *, training_only: bool = False) -> dict[str, Any]:
    """The dotted keys that bear on a run's results or, with `training_only`, on its weights."""
    keys = {key: value for key, value in leaves(table) if Mark.INCIDENTAL not in marks_of(key)}
    if training_only:
        watched = ("data.val",) if table.get("schedule", {}).get("name") == "plateau" else ()
        keys = {key: value for key, value in keys.items() if bears_on_training(key) or _is_under(key, watched)}
    keys = {key: value for key, value in keys.items() if value != {} or ".augmentations." in key}
    if order := list(table.get("views", {}).get("augmentations", {})):
        keys["views.augmentations (order)"] = order
    return keys


def bears_on_training(key: str) -> bool:
    return Mark.SCORING not in marks_of(key)


def _is_under(key: str, parents: tuple[str, ...]) -> bool:
    return f"{key}.".startswith(tuple(f"{parent}." for parent in parents))
