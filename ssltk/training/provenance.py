"""Record in the folder what made a run, and notice when a finished run's images are no longer the same."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ssltk import console, files
from ssltk.data.preloader import content_fingerprint
from ssltk.data.sources import Source
from ssltk.errors import UserError
from ssltk.evaluation.dense import has_masks
from ssltk.evaluation.sets import open_sets
from ssltk.recipe.migrations import retired_in
from ssltk.recipe.resolved import Recipe
from ssltk.runs import RunFolder
from ssltk.training.request import Changes, Request, changes_in_words, reads_more_files, was_read_otherwise


def write(folder: RunFolder, request: Request, changes: Changes, step: int, **chosen: Any) -> None:
    """As training starts or resumes: the recipe, the plugins' code, and what the run has `chosen`."""
    before = folder.read_provenance() if step else {}
    notes = [f"from step {step:,}, {now}" for now in retired_in(folder.as_written()).values()] if step else []
    notes += changes_in_words(changes, step)
    for note in notes:
        console.say("note", note)
    for code in request.code:
        with files.replacing(folder.plugins / code.name) as draft:
            draft.write_bytes(code.text)
    folder.record(
        **request.provenance(),
        folder=os.path.abspath(folder.path),
        changes=[*before.get("changes", []), *notes],
        diverged=False,
        trackers=before.get("trackers", {}),
        **chosen,
    )
    folder.write_recipe(request.recipe.table())


def scored_sets(recipe: Recipe, sets: Iterable[Source | None]) -> dict[str, str]:
    """The fingerprints of the evaluators' two sets: of their content, if evaluation reads all of it."""
    keys = (
        "data.train" if recipe.evaluation.train is None else "evaluation.train",
        "data.val" if recipe.evaluation.val is None else "evaluation.val",
    )
    return {
        key: fingerprint(source, by_content=source.count_images() <= recipe.evaluation.max_images)
        for key, source in zip(keys, sets, strict=False)
        if source and key != "data.train"
    }


def groups_and_masks(recipe: Recipe, sets: Iterable[Source | None]) -> str:
    """A digest of what scores depend on and training does not. Groups count by their order, not by name."""
    digest, numbers = hashlib.sha256(), dict[str | None, int]()
    for source in sets:
        if source and (has_masks([source]) or any(record.group for record in source.first)):
            for record in source.sample(recipe.evaluation.max_images):
                mask = record.mask is not None and replace(record, content=record.mask).digest()
                digest.update(ascii((numbers.setdefault(record.group, len(numbers)), mask)).encode())
    return digest.hexdigest()


def check_unchanged(folder: RunFolder, recipe: Recipe, source: Source) -> None:
    provenance = folder.read_provenance()
    if "scored" not in provenance or was_read_otherwise(folder):
        return
    sets = open_sets(recipe, source)
    before = {"data.train": provenance["data"], **provenance["scored"]}
    now = {"data.train": fingerprint(source, provenance["cached"]), **scored_sets(recipe, sets)}
    if "groups_and_masks" in provenance:
        before["a group or a mask"] = provenance["groups_and_masks"]
        now["a group or a mask"] = groups_and_masks(recipe, sets)
    for key in before | now:
        if before.get(key) != now.get(key):
            if any(x and reads_more_files(folder, x) for x in (source, *sets)):
                console.say(
                    "note", "its scores are without the HEIC, DICOM and JPEG 2000 files, which were not read then"
                )
                return
            raise UserError(
                f"{key} has changed since {folder} finished, so its scores are not those of these images. "
                "Set another output=DIR to train again, or score its encoder on them with ssltk eval."
            )


def fingerprint(source: Source, by_content: bool) -> str:
    return content_fingerprint(source) if by_content else source.fingerprint()
