"""Which folder a command means, and whether the run in it is the one that the command asks for."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ssltk.data import extras
from ssltk.data.sources import Source
from ssltk.data.sources.filenames import suffix_of
from ssltk.errors import UserError
from ssltk.recipe.differences import bears_on_training, differences
from ssltk.recipe.identity import input_digests, plugin_code
from ssltk.recipe.marks import Mark
from ssltk.recipe.merge import Table, leaves
from ssltk.recipe.migrations import FORMAT, migrated, retired_in
from ssltk.recipe.reader import SHIPPED, MergedRecipe, is_path_key, parse_overrides
from ssltk.recipe.resolved import Recipe
from ssltk.recipe.settings import keys_marked
from ssltk.runs import RunFolder, without_secrets

Changes = dict[str, tuple[Any, Any]]
"""By dotted key, the stored value and the one asked for."""
LENGTH = {"train.steps", "train.epochs"}
_TYPES_SINCE_FORMAT_3 = frozenset(("jp2", "j2k", "j2c", "jpx", "jpf", *extras.BY_SUFFIX))
_KIND_OF_RUN = re.compile(r"(head|views|constraints\.[^.]+)\.name|train\.seed|data\.(train|val).*")


class Request:
    """A recipe, with the content of what it names."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.code, self.inputs = recipe, plugin_code(recipe), input_digests(recipe)
        self.listing = ""
        """The training set's fingerprint, once that is open."""
        self.kept: list[str] = []
        """The keys that have a stored run's values, where the command alone would give them others."""

    def provenance(self) -> dict[str, Any]:
        code = [{"name": x.name, "sha256": x.digest, "trains": x.trains} for x in self.code]
        return {"code": code, "inputs": self.inputs, "listing": self.listing, "kept": self.kept}

    def find_folder(self, stem: str, unchanged: MergedRecipe) -> RunFolder:
        """The `output`, or else a folder of format 1 that the same command made, or else the default one."""
        if self.recipe.output:
            return RunFolder(Path(self.recipe.output))
        runs = Path.cwd() / "runs"
        if earlier := [folder for folder in _siblings(runs, stem) if folder.has_work and _is_earlier(folder)]:
            # Its hash is of the overrides as they were typed. Options have been added, so its recipe is compared too.
            then = self._with(_as_format(1, self.recipe.merged))
            changed = then._overridden(_as_format(1, unchanged))
            hashed = runs / _named(stem, changed)
            for folder in sorted(earlier, key=lambda folder: folder.path != hashed):
                if folder.path == hashed or not then._differences(folder, training_only=True):
                    return folder
        return self._default_folder(stem, unchanged)

    def _default_folder(self, stem: str, unchanged: MergedRecipe) -> RunFolder:
        """runs/<stem>, with a hash if overrides change the training. A run that began under another hash is found."""
        changed, runs = self._overridden(unchanged), Path.cwd() / "runs"
        by_content = {key: self.inputs.get(key, new) for key, new in changed.items() if not is_path_key(key)}
        if changed:
            by_content |= {"data": self.listing, "code": sorted(x.digest for x in self.code if x.trains)}
        folder = RunFolder(runs / _named(stem, without_secrets(by_content)))
        if folder.has_work:
            return folder
        return next((other for other in _siblings(runs, stem) if self._carries_on(other)), folder)

    def for_folder(self, folder: RunFolder) -> "Request":
        """A run that an earlier release began keeps its settings, though defaults and shipped recipes have changed."""
        kept = set(folder.read_provenance().get("kept", ())) if folder.has_work else set()
        if not (kept or (folder.has_work and _is_earlier(folder))):
            return self
        changes = self._changed_settings(folder, training_only=True)
        if any(map(_KIND_OF_RUN.fullmatch, changes.keys() - kept)):
            return self
        merged, stored = self.recipe.merged, folder.stored()
        own = {key for key, file in merged.origins.items() if not file or not file.is_relative_to(SHIPPED)}
        asked = {key: value for key, value in leaves(merged.table) if key in own or is_path_key(key)}
        table = stored.changed(parse_overrides(asked), None).table
        for section in ("data", "evaluation"):  # Naming the training set again cleared the keys that go with it.
            table[section] = stored.table[section] | table[section]
        request = self._with(MergedRecipe(table, merged.origins))
        request.kept = list(differences(request.recipe.table(), self.recipe.table()))
        return self if kept and not kept.issuperset(request.kept) else request

    def check(self, folder: RunFolder) -> Changes:
        """Refuse a folder that holds other work. What is returned lengthens the run, or follows a divergence."""
        self._refuse_others_files(folder)
        if not folder.has_work:
            return {}
        changes = self._changes(folder, training_only=True)
        # Until there are results, the evaluators may change: a failing one must not cost the training.
        if folder.finished and not changes.keys() & LENGTH:
            changes = self._changes(folder, training_only=False)
        diverged = bool(folder.read_provenance().get("diverged"))
        # A set that was read word for word may now need a key to be read at all.
        free = LENGTH | (set(keys_marked(Mark.OF_ONE_SET)) if was_read_otherwise(folder) else set())
        refused = {
            key: values
            for key, values in changes.items()
            if ".".join(key.split(".")[:2]) not in free and not (diverged and _calms(key, *values))
        }
        if refused:
            raise different_run(folder, refused)
        return changes

    def _with(self, merged: MergedRecipe) -> "Request":
        request = Request(Recipe(merged, self.recipe.registry))
        request.listing = self.listing
        return request

    def _overridden(self, unchanged: MergedRecipe) -> dict[str, Any]:
        try:
            usual = self.recipe.table_of(unchanged)
        except UserError:  # The overrides mend it.
            usual = {}
        return {key: new for key, (_, new) in differences(usual, self.recipe.table(), training_only=True).items()}

    def _carries_on(self, folder: RunFolder) -> bool:
        provenance = folder.read_provenance()
        if provenance.get("listing") != self.listing:
            return False
        request = self._with(_as_format(2, self.recipe.merged)) if _is_earlier(folder) else self.for_folder(folder)
        changes = request._changes(folder, training_only=True)
        return not changes or (bool(provenance.get("diverged")) and all(_calms(key, *x) for key, x in changes.items()))

    def _changes(self, folder: RunFolder, training_only: bool) -> Changes:
        changes, provenance = self._changed_settings(folder, training_only), folder.read_provenance()
        if "code" not in provenance:
            return changes
        for key in provenance["inputs"].keys() & self.inputs.keys():
            changes.pop(key, None)
            if provenance["inputs"][key] != self.inputs[key] and (bears_on_training(key) or not training_only):
                changes[key] = "one content", "another"
        before = {x["sha256"]: x["name"] for x in provenance["code"] if x["trains"] or not training_only}
        now = {x.digest: x.name for x in self.code if x.trains or not training_only}
        for digest in before.keys() ^ now.keys():
            changes[f"the code of {(before | now)[digest]}"] = "one version", "another"
        return changes

    def _changed_settings(self, folder: RunFolder, training_only: bool) -> Changes:
        changes = self._differences(folder, training_only)
        if folder.finished and not folder.provenance.exists():
            return changes  # Format 1 knows a finished run's images only by their paths.
        return {key: values for key, values in changes.items() if not is_path_key(key)}

    def _differences(self, folder: RunFolder, training_only: bool) -> Changes:
        stored = folder.stored()
        try:
            table = self.recipe.table_of(stored)  # An option that is newer than the run counts as having its default.
        except UserError:
            table = stored.table
        return differences(without_secrets(table), without_secrets(self.recipe.table()), training_only=training_only)

    def _refuse_others_files(self, folder: RunFolder) -> None:
        if folder.path.exists() and not folder.path.is_dir():
            raise UserError(f"output: {folder} is a file. Name a folder.")
        if folder.is_run:
            return
        if taken := [path for path in folder.own_paths() if os.path.lexists(path) and self._would_write(folder, path)]:
            raise UserError(
                f"{folder} is no run folder, and its {taken[0].name} would be overwritten. Set another output."
            )
        here = Path(os.path.realpath(folder.path))
        occupied = here.is_dir() and any(not path.name.startswith(".") for path in here.iterdir())
        for key, place in _places(self.recipe.table()):
            if occupied and (here.is_relative_to(place) or (here == place.parent and not place.is_dir())):
                raise UserError(f"output: {folder} holds the images of {key}. Give the run a folder of its own.")

    def _would_write(self, folder: RunFolder, path: Path) -> bool:
        if path == folder.plugins:
            return bool(self.code)
        return path != folder.trackers or bool(self.recipe.train.trackers)


def different_run(folder: RunFolder, changes: Changes) -> UserError:
    # A component that only one side has gets one line, and not one for each of its options.
    alone = tuple(
        key.removesuffix("name") for key, values in changes.items() if key.endswith(".name") and None in values
    )
    named = {key: values for key, values in changes.items() if key.endswith(".name") or not key.startswith(alone)}
    lines = [f"  {key}: {_text(old)} there, {_text(new)} here" for key, (old, new) in named.items()]
    hints = [
        "Set another output=DIR for a new run. To score the stored one otherwise, use ssltk eval.",
        f"To go on with the stored one as it is: ssltk train {folder} output={folder}",
    ]
    return UserError("\n".join([f"{folder} holds a run of a different recipe:", *lines, *hints]))


def _calms(key: str, old: Any, new: Any) -> bool:
    """Whether a change is one that the message about a divergence advises."""
    if key == "optimizer.lr" or re.fullmatch(r"(head|constraints\.[^.]+)\.weight", key):
        return old is not None and new is not None and new < old
    if key == "optimizer.clip_norm":
        return new is not None and (old is None or new < old)
    return key == "train.precision" and new in ("fp32", "bf16")


def changes_in_words(changes: Changes, step: int) -> list[str]:
    return [
        f"from step {step:,}, {key} is {'unset' if new is None else new}, not {'unset' if old is None else old}"
        for key, (old, new) in changes.items()
    ]


def was_read_otherwise(folder: RunFolder) -> bool:
    """Whether its fingerprints are those of a way of reading images that is gone."""
    return folder.has_work and "data.literal" in retired_in(folder.as_written())


def reads_more_files(folder: RunFolder, source: Source) -> bool:
    """Whether the source has files of a type that the release which began the run left out."""
    records = (record for part in source.parts for record in part.read_labels())
    return _is_earlier(folder) and any(suffix_of(record.key) in _TYPES_SINCE_FORMAT_3 for record in records)


def _as_format(number: int, merged: MergedRecipe) -> MergedRecipe:
    return MergedRecipe(migrated(merged.table | {"format": number}), merged.origins)


def _is_earlier(folder: RunFolder) -> bool:
    return folder.as_written().get("format", FORMAT) < FORMAT


def _named(stem: str, changed: dict[str, Any]) -> str:
    return f"{stem}-{hashlib.sha1(json.dumps(changed).encode()).hexdigest()[:6]}" if changed else stem


def _siblings(runs: Path, stem: str) -> Iterator[RunFolder]:
    for path in sorted(runs.iterdir()) if runs.is_dir() else ():
        if re.fullmatch(rf"{re.escape(stem)}(-[0-9a-f]{{6}})?", path.name) and RunFolder(path).is_run:
            yield RunFolder(path)


def _places(table: Table) -> Iterator[tuple[str, Path]]:
    """The local paths of a recipe's images."""
    for key, value in leaves(table):
        if is_path_key(key) and key.startswith(("data.", "evaluation.")):
            places = value if isinstance(value, list) else [value]
            yield from ((key, Path(os.path.realpath(place))) for place in places if os.path.isabs(str(place)))


def _text(value: Any) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False)
