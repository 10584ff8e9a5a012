"""Notice that a finished run's images are no longer those that it was trained or scored on."""

from collections.abc import Iterable

from ssltk.data.preloading import content_fingerprint
from ssltk.data.sources import Source
from ssltk.errors import UserError
from ssltk.evaluation.sets import open_sets
from ssltk.recipe.resolved import Recipe
from ssltk.runs import RunFolder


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
