"""The run folder: its files, its lock, and what it records of how it was made."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomli_w
from filelock import FileLock, Timeout

from ssltk import files, urls
from ssltk.errors import UserError
from ssltk.recipe.merge import Table
from ssltk.recipe.model_folders import LOCAL
from ssltk.recipe.reader import MergedRecipe, parse_file, read_recipe, shown

FORMAT = 2
LOCK_WAIT_SECONDS = 6  # The workers of a killed run take up to five seconds to notice, and hold its lock till then.
_HEADER = "# The resolved recipe of an ssltk run.\n"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe, self.metrics, self.results = path / "recipe.toml", path / "metrics.jsonl", path / "results.json"
        self.encoder, self.start, self.checkpoints = path / "encoder", path / "start", path / "checkpoints"
        self.report, self.skipped, self.labelled = path / "report.html", path / "skipped.jsonl", path / "labelled.npy"
        self.control = path / "control"
        self.provenance, self.plugins, self.trackers = path / "provenance.json", path / "plugins", path / "trackers"

    def __str__(self) -> str:
        return shown(self.path)

    @property
    def is_run(self) -> bool:
        return self.recipe.is_file() and self.recipe.read_bytes().startswith(_HEADER.encode())

    @property
    def finished(self) -> bool:
        return self.recipe.exists() and self.results.exists()

    @property
    def has_work(self) -> bool:
        """Whether using it for another recipe would lose anything."""
        return self.is_run and (self.finished or any(self.checkpoints.glob("step-*")))

    def own_paths(self) -> list[Path]:
        return [path for path in vars(self).values() if path != self.path]

    def read_results(self) -> dict[str, Any]:
        if not self.recipe.exists():
            raise UserError(f"{self} is no run folder.")
        if not self.finished:
            raise UserError(f"{self} has not finished. Resume it with its training command.")
        return files.read_json(self.results, FORMAT)

    def read_provenance(self) -> dict[str, Any]:
        """Empty for a folder of format 1."""
        return files.read_json(self.provenance, FORMAT) if self.provenance.exists() else {}

    def record(self, **entries: Any) -> None:
        files.write_json(self.provenance, self.read_provenance() | {"format": FORMAT, **entries})

    def as_written(self) -> Table:
        """Its recipe, in the format of the release that last trained in it."""
        return parse_file(self.recipe)

    def stored(self) -> MergedRecipe:
        """Its recipe, in today's format. What has moved along with the folder is found where it is now."""
        merged = read_recipe(self.recipe.resolve())
        written_at = self.read_provenance().get("folder")
        if not written_at and self.finished:
            written_at = self.read_results().get("run", {}).get("folder")
        table = _relocated(merged.table, written_at, os.path.abspath(self.path)) if written_at else merged.table
        if isinstance(table.get("plugins"), list):
            table["plugins"] = [self._as_it_was(file) for file in table["plugins"]]
        return replace(merged, table=table)

    def write_recipe(self, table: Table) -> None:
        files.write_text(self.recipe, _HEADER + tomli_w.dumps(without_secrets(table)))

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
            self._remove_own_drafts()
            yield

    def _remove_own_drafts(self) -> None:
        """What a killed run left half written."""
        names = "|".join([r"step-\d{9}", *(re.escape(path.name) for path in self.own_paths())])
        for draft in [*self.path.glob(".*.partial"), *self.checkpoints.glob(".*.partial")]:
            if re.fullmatch(rf"\.({names})\.\d+\.partial", draft.name):
                files.remove(draft)

    def _as_it_was(self, plugin: str) -> str:
        """The folder's copy, if the file has been edited or lost."""
        file, copy = Path(plugin), self.plugins.absolute() / Path(plugin).name
        unchanged = not copy.is_file() or (file.is_file() and file.read_bytes() == copy.read_bytes())
        return plugin if unchanged else str(copy)


def without_secrets(value: Any) -> Any:
    return _with_texts(value, urls.cleaned)


def shareable(value: Any) -> Any:
    """For results and trackers, which others see. A recipe must keep enough of a URL to open it again."""
    return _with_texts(value, urls.shareable)


def _relocated(table: Table, old_folder: str, new_folder: str) -> Table:
    def found(text: str) -> str:
        prefix = LOCAL if text.startswith(LOCAL) else ""
        path = text.removeprefix(prefix)
        if not os.path.isabs(path) or _is_there(path) or Path(path).anchor != Path(old_folder).anchor:
            return text
        moved = os.path.normpath(os.path.join(new_folder, os.path.relpath(path, old_folder)))
        return prefix + moved if _is_there(moved) else text

    return _with_texts(table, found)


def _is_there(path: str) -> bool:
    """A pattern or a split's name may follow what must exist."""
    pattern = re.search(r"[*?\[{]", path)
    plain = os.path.dirname(path[: pattern.start()]) if pattern else path.partition("#")[0]
    return os.path.exists(path) or os.path.exists(plain)


def _with_texts(value: Any, change: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def read_metrics(file: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in file.read_bytes().splitlines()] if file.exists() else []
