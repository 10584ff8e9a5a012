"""The run folder: where it is, who may use it, and how far it has got."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomli_w
from filelock import FileLock, Timeout

from ssltk import files
from ssltk.errors import UserError
from ssltk.recipe.differences import differences, significant
from ssltk.recipe.merge import Table
from ssltk.recipe.reading import Draft, read_recipe, shown
from ssltk.recipe.resolved import Recipe

FORMAT = 1
LOCK_WAIT_SECONDS = 6  # The workers of a killed run take up to five seconds to notice, and hold its lock till then.


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe, self.metrics, self.results = path / "recipe.toml", path / "metrics.jsonl", path / "results.json"
        self.encoder, self.start, self.checkpoints = path / "encoder", path / "start", path / "checkpoints"
        self.report, self.skipped = path / "report.html", path / "skipped.jsonl"

    def __str__(self) -> str:
        return shown(self.path)

    @classmethod
    def for_recipe(cls, recipe: Recipe, file: Path, unchanged: Draft) -> "RunFolder":
        """The default is runs/<stem>, with a hash if overrides change the training of the recipe in `file`."""
        if recipe.output:
            return cls(Path(recipe.output))
        training, name = significant(recipe.table(), training_only=True), file.stem
        try:
            same = training == significant(Recipe(unchanged, recipe.registry).table(), training_only=True)
        except UserError:
            same = False
        if not same:
            # Only what the overrides changed is hashed, so a later release's new option does not move the folder.
            changed = {key: value for key, value in training.items() if _is_overridden(key, recipe.draft)}
            removed = sorted(
                key for key, origin in recipe.draft.origins.items() if origin is None and _is_off(key, recipe)
            )
            name += "-" + hashlib.sha1(json.dumps([changed, removed], sort_keys=True).encode()).hexdigest()[:6]
        return cls(Path.cwd() / "runs" / name)

    @property
    def finished(self) -> bool:
        return self.recipe.exists() and self.results.exists()

    def read_results(self) -> dict[str, Any]:
        if not self.finished:
            state = (
                "has not finished. Resume it with its training command" if self.recipe.exists() else "is no run folder"
            )
            raise UserError(f"{self} {state}.")
        return files.read_json(self.results, FORMAT)

    def stored(self) -> Draft:
        return read_recipe(self.recipe.resolve())

    def check_fits(self, recipe: Recipe) -> None:
        """Refuse a folder that holds another recipe's work, or somebody else's files."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"output: {self} is a file. Name a folder.")
        ours = self.recipe.exists() and self.recipe.read_bytes().startswith(_HEADER.encode())
        taken = [path for path in vars(self).values() if path != self.path and path.exists()]
        if taken and not ours:
            raise UserError(
                f"{self} is no run folder, and its {taken[0].name} would be overwritten. Set another output."
            )
        if not (self.finished or any(self.checkpoints.glob("step-*"))):
            return
        # Until there are results, the evaluators may change: a failing one must not cost the training.
        changed = differences(_with_defaults(self.stored(), recipe), recipe.table(), training_only=not self.finished)
        if changed:
            lines = [f"  {key}: {_text(old)} there, {_text(new)} here" for key, (old, new) in changed.items()]
            hint = "Set another output=DIR, or delete the folder. To score its encoder otherwise, use ssltk eval."
            raise UserError("\n".join([f"{self} holds a run of a different recipe:", *lines, hint]))

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock", timeout=LOCK_WAIT_SECONDS).acquire()
        except Timeout:
            raise UserError(f"another run is using {self}. Wait for it, or set another output=DIR.") from None
        except OSError as error:
            raise UserError(f"cannot write to {self}: {error.strerror}.") from None
        with lock:
            for leftover in [*self.path.glob(".*.partial"), *self.checkpoints.glob(".*.partial")]:
                files.remove(leftover)
            yield

    def write_recipe(self, recipe: Recipe) -> None:
        files.write_text(self.recipe, _HEADER + tomli_w.dumps(recipe.table()))


_HEADER = "# The resolved recipe of an ssltk run.\n"


def _with_defaults(stored: Draft, recipe: Recipe) -> Table:
    """An option that is newer than the stored recipe counts as having had its default."""
    try:
        return Recipe(stored, recipe.registry).table()
    except UserError:
        return stored.table


def _is_overridden(key: str, draft: Draft) -> bool:
    return any(origin is None and f"{key}.".startswith(f"{set_key}.") for set_key, origin in draft.origins.items())


def _is_off(key: str, recipe: Recipe) -> bool:
    value: Any = recipe.draft.table
    for part in key.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    return value is None and bool(significant({key: 0}, training_only=True))


def _text(value: Any) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False)
