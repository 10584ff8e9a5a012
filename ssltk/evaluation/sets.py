"""Open the sets that the evaluators fit on and score, and refuse those that can give no honest score."""

from typing import Any

from ssltk.data.records import in_order
from ssltk.data.sources import Source, open_source
from ssltk.errors import OptionError, UserError, under
from ssltk.recipe.resolved import ScoringRecipe


def open_sets(recipe: ScoringRecipe, training: Source | None = None) -> tuple[Source, Source | None]:
    """What `evaluation` names, and otherwise what `data` names. `training` is data.train, if that is open already."""
    data, evaluation = recipe.data, recipe.evaluation

    def opened(key: str, spec: Any, split: str) -> Source:
        layout = evaluation.layout
        if layout == "auto" and not (evaluation.train is not None and key.startswith("evaluation")):
            layout = data.layout
        with under(key):
            return open_source(spec, layout, data, split)

    if evaluation.train is not None:
        key, spec = "evaluation.train", evaluation.train
    elif data.train is not None:
        key, spec = "data.train", data.train
    else:
        raise OptionError("data.train", "name the images, as in data.train=path/to/images.")
    is_open = key == "data.train" and evaluation.layout in ("auto", data.layout)
    fitting = training if training and is_open else opened(key, spec, "train")

    if evaluation.val is not None:
        key, spec = "evaluation.val", evaluation.val
    elif data.val is not None and not (key == "evaluation.train" and fitting.has_validation_split):
        key, spec = "data.val", data.val
    elif not fitting.has_validation_split:
        return fitting, None
    scored = opened(key, spec, "val")
    fitting, scored = fitting.beside(scored), scored.beside(fitting)
    named_for_it = key == "evaluation.val" or (key == "data.val" and evaluation.train is None)
    if not named_for_it and (_are_the_same(fitting, scored) or _share_no_class(fitting, scored)):
        return fitting, None
    with under(key):
        _check(fitting, scored)
    return fitting, scored


def check_alignable(source: Source) -> None:
    if not source.domains:
        raise OptionError(
            "data.align_domains",
            f"{source.name} has no domains, so there are no means to subtract. Lay the images out as "
            'domain/class/image, or give data.train = {one = "...", other = "..."}.',
        )


def _check(fitting: Source, scored: Source) -> None:
    if _are_the_same(fitting, scored):
        count = "" if scored.length is None else f" of {scored.length:,} images"
        raise UserError(f"this is the training set{count} too, so every score would be inflated. Set it to false.")
    if _share_no_class(fitting, scored):
        ours, theirs = (", ".join(in_order(source.classes)[:3]) for source in (scored, fitting))
        raise UserError(
            f"its classes ({ours}) and those of {fitting.name} ({theirs}) have no name in common, so nothing could be "
            "scored right. Give both the same names, or set it to false."
        )


def _are_the_same(one: Source, other: Source) -> bool:
    """By the images that were read to open them. Lesser overlaps are found when all are read to be scored."""
    if None not in (one.length, other.length) and one.length != other.length:
        return False
    if len(one.parts) != len(other.parts) or len(one.first) != len(other.first):
        return False
    pairs = zip(one.first, other.first, strict=True)
    return all(a.classes == b.classes and a.digest() == b.digest() for a, b in pairs)


def _share_no_class(one: Source, other: Source) -> bool:
    """Uncounted sets are read only if their first images have labels, and none in common."""
    ours, theirs = (
        set(source.classes) if source.counted else {name for record in source.first for name in record.classes}
        for source in (one, other)
    )
    if not ours or not theirs or ours & theirs:
        return False
    return set(one.classes).isdisjoint(other.classes)
