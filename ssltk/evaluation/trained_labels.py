"""Which images' labels an encoder has trained on. Those images can never be scored."""

import os
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ssltk import console, files
from ssltk.data.records import Record
from ssltk.data.sources import Files, Source, open_source
from ssltk.errors import UserError
from ssltk.evaluation.extraction import as_digests
from ssltk.recipe.merge import leaves
from ssltk.recipe.resolved import Recipe
from ssltk.runs import RunFolder

WITHHELD_SHARE, WITHHELD_AMONG = 0.2, 50_000


@dataclass(frozen=True)
class Withheld:
    """Says which images have their labels hidden from training. It goes by content, so a copy is hidden too."""

    digests: frozenset[bytes]

    @classmethod
    def choose(cls, source: Source, val: Source | None) -> "Withheld":
        """Those of a `val` that lies within the source. Without a `val`, a seeded fifth of each class.

        A class's only label is never taken.
        """
        if val:
            inside = val.records() if _lies_within(val, source) else ()
            return cls(frozenset(record.digest() for record in inside))
        by_class: dict[str, set[bytes]] = defaultdict(set)
        for record in source.sample(WITHHELD_AMONG):
            if record.classes:
                by_class[record.classes[0]].add(record.digest())
        chosen: list[bytes] = []
        for digests in by_class.values():
            if len(digests) > 1:
                chosen += random.Random(0).sample(sorted(digests), max(1, round(WITHHELD_SHARE * len(digests))))
        return cls(frozenset(chosen))

    def __call__(self, record: Record) -> bool:
        return record.digest() in self.digests


def of_source(source: Source) -> np.ndarray:
    """The digests of all its labelled images. Nothing is decoded."""

    def digests() -> Iterator[bytes]:
        with console.progress("labels", source.length) as advance:
            for record in source.records():
                if record.classes:
                    yield record.digest()
                advance(1)

    return as_digests(digests())


def of_models(names: Iterable[object]) -> np.ndarray:
    """What is remembered by those of the `names` that are runs, or exports in runs."""
    runs = {run.path.resolve(): run for run in map(_run_named, names) if run}
    return np.concatenate([as_digests([]), *map(_of_run, runs.values())])


def models_in(recipe: Recipe) -> list[object]:
    """Every option that could name the model that a run starts from, or one that teaches it."""
    choices = [recipe.encoder, recipe.head, *recipe.constraints.values()]
    return [value for choice in choices for _, value in leaves(choice.options)]


def remember(folder: RunFolder, digests: np.ndarray) -> None:
    with files.replacing(folder.labelled) as merged, merged.open("wb") as stream:
        np.save(stream, np.unique(digests))


def _lies_within(val: Source, source: Source) -> bool:
    """A quick look by name, before training. Whatever it misses is found by content afterwards, and is not scored."""
    shards = {os.path.realpath(part.location) for part in source.parts if not part.random_access}
    if all(os.path.realpath(part.location) in shards for part in val.parts):
        return True
    wanted = {(os.path.basename(record.key), record.classes): record for record in val.first}
    listed = (record for part in source.parts if isinstance(part, Files) for record in part.listed)
    found = set()
    for record in listed:
        name = os.path.basename(record.key), record.classes
        if name in wanted and name not in found and record.digest() == wanted[name].digest():
            found.add(name)
    return 2 * len(found) > len(wanted)


def _run_named(name: object) -> RunFolder | None:
    if not isinstance(name, str | Path):
        return None
    path = Path(str(name).removeprefix("local-dir:"))
    if not name or not os.path.isdir(path):
        return None
    run = RunFolder(path.resolve().parent if path.resolve().name == "encoder" else path)
    return run if run.finished else None


def _of_run(run: RunFolder) -> np.ndarray:
    file = run.labelled
    if file.exists():
        try:
            return np.load(file).astype(np.int64)
        except (OSError, ValueError, EOFError) as error:
            raise UserError(f"cannot read {file}, which names the images that may not be scored: {error}") from None
    stored = run.stored().table
    if stored.get("head", {}).get("name") != "supervised":
        return as_digests([])
    try:  # Format 1 remembered nothing but where the images were.
        return of_source(open_source(stored["data"]["train"], stored["data"].get("layout", "auto"), split=None))
    except UserError as error:
        console.say("note", f"{run} trained on labels, and any of those images would inflate its scores: {error}")
        return as_digests([])
