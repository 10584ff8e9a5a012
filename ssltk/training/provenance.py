"""Record in the folder what made a run, and notice when a finished run's images are no longer the same."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ssltk import files, runs
from ssltk.data.cached import CachedFeed
from ssltk.data.preloader import content_fingerprint
from ssltk.data.sources import Source
from ssltk.errors import UserError
from ssltk.evaluation.sets import open_sets
from ssltk.recipe.resolved import Recipe
from ssltk.runs import RunFolder
from ssltk.training.summary import changes_in_words

if TYPE_CHECKING:
    from ssltk.training.run import Run


def write(run: "Run") -> None:
    """As training starts or resumes: the recipe, the plugins' code and provenance.json."""
    folder, cached = run.folder, isinstance(run.feed, CachedFeed)
    before: dict[str, Any] = folder.read_provenance() if run.saved else {"began_at_format": runs.FORMAT}
    folder.write_recipe(run.recipe.table())
    for code in run.request.code:
        with files.replacing(folder.plugins / code.name) as draft:
            draft.write_bytes(code.text)
    withholds_labels = run.scorer.training_source is not run.source
    folder.record(
        **run.request.provenance(),
        folder=os.path.abspath(folder.path),
        began_at_format=before.get("began_at_format", 1),
        changes=[*before.get("changes", []), *changes_in_words(run.changes, run.saved.get("step", 0))],
        diverged=False,
        trackers=before.get("trackers", {}),
        data=fingerprint(run.source, cached) if withholds_labels else run.feed.fingerprint,
        cached=cached,
        bands=run.bands.as_json(),
        channels=run.bands.count,
        canvas=run.canvas,
        size=run.context.size,
    )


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


def check_unchanged(folder: RunFolder, recipe: Recipe, source: Source) -> None:
    provenance = folder.read_provenance()
    if "scored" not in provenance:
        return
    before = {"data.train": provenance["data"], **provenance["scored"]}
    now = {"data.train": fingerprint(source, provenance["cached"]), **scored_sets(recipe, open_sets(recipe, source))}
    for key in before | now:
        if before.get(key) != now.get(key):
            raise UserError(
                f"{key} has changed since {folder} finished, so its scores are not those of these images. "
                "Set another output=DIR to train again, or score its encoder on them with ssltk eval."
            )


def fingerprint(source: Source, by_content: bool) -> str:
    return content_fingerprint(source) if by_content else source.fingerprint()
