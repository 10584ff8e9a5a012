"""Notice that a finished run's images are no longer those that it was trained or scored on."""

from typing import Any

from ssltk.data.preloading import content_fingerprint
from ssltk.data.sources import Source, open_source
from ssltk.errors import UserError, under
from ssltk.recipe.resolved import Recipe
from ssltk.runs import RunFolder


def scored_sets(recipe: Recipe) -> dict[str, str]:
    """By recipe key, the fingerprint of each set that is only scored: its content's, if evaluation reads all of it."""
    specs: dict[str, Any] = {
        "data.val": recipe.data.val,
        "evaluation.train": recipe.evaluation.train,
        "evaluation.val": recipe.evaluation.val,
    }
    fingerprints = {}
    for key, spec in specs.items():
        if spec is not None:
            with under(key):
                source = open_source(spec, _layout(recipe, key), recipe.data, key.partition(".")[2])
                whole = source.count_images() <= recipe.evaluation.max_images
                fingerprints[key] = content_fingerprint(source) if whole else source.fingerprint()
    return fingerprints


def _layout(recipe: Recipe, key: str) -> str:
    own = key.startswith("evaluation") and (recipe.evaluation.train is not None or recipe.evaluation.layout != "auto")
    return recipe.evaluation.layout if own else recipe.data.layout


def check_unchanged(folder: RunFolder, recipe: Recipe, source: Source) -> None:
    provenance = folder.read_provenance()
    if "scored" not in provenance:
        return
    before = {"data.train": provenance["data"], **provenance["scored"]}
    now = {"data.train": training_set(source, provenance["cached"]), **scored_sets(recipe)}
    for key in before | now:
        if before.get(key) != now.get(key):
            raise UserError(
                f"{key} has changed since {folder} finished, so its scores are not those of these images. "
                "Set another output=DIR to train again, or score its encoder on them with ssltk eval."
            )


def training_set(source: Source, cached: bool) -> str:
    return content_fingerprint(source) if cached else source.fingerprint()
