"""The run folder: where it is, who may use it, and how far it has got."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tomli_w
from filelock import FileLock, Timeout

from ssltk import files
from ssltk.errors import UserError
from ssltk.recipe.differences import differences
from ssltk.recipe.merge import Table
from ssltk.recipe.reading import Draft, read_recipe, shown

if TYPE_CHECKING:  # It imports torch, which reading a run does not need.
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
    def for_recipe(cls, recipe: "Recipe", file: Path, unchanged: Draft) -> "RunFolder":
        """The default is runs/<stem>, with a hash if overrides change the training of the recipe in `file`."""
        if recipe.output:
            return cls(Path(recipe.output))
        try:
            usual = recipe.table_of(unchanged)
        except UserError:  # The overrides mend it.
            usual = {}
        changed = differences(usual, recipe.table(), training_only=True)
        digest = hashlib.sha1(json.dumps({key: new for key, (_, new) in changed.items()}).encode()).hexdigest()
        return cls(Path.cwd() / "runs" / (f"{file.stem}-{digest[:6]}" if changed else file.stem))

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

    def check_fits(self, recipe: "Recipe") -> None:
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

    def write_recipe(self, recipe: "Recipe") -> None:
        files.write_text(self.recipe, _HEADER + tomli_w.dumps(recipe.table()))


_HEADER = "# The resolved recipe of an ssltk run.\n"


def _with_defaults(stored: Draft, recipe: "Recipe") -> Table:
    """An option that is newer than the stored recipe counts as having had its default."""
    try:
        return recipe.table_of(stored)
    except UserError:
        return stored.table


def _text(value: Any) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False)


def read_metrics(file: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in file.read_bytes().splitlines()] if file.exists() else []
