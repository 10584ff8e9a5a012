"""Say in a sentence whether the encoder is any good."""

from typing import Any

from torch import Tensor

from ssltk.contracts.evaluator import Scores
from ssltk.evaluation.results import numbers_of, shown
from ssltk.evaluation.scoring import Evaluation
from ssltk.evaluators.rankme import effective_rank
from ssltk.layers import spread

COLLAPSED_SPREAD, COLLAPSED_RANK = 0.01, 2.0


def is_collapsed(vectors: Tensor) -> bool:
    """Whether the features have shrunk to one direction, or vary along hardly more than one."""
    if not vectors.isfinite().all() or spread(vectors) < COLLAPSED_SPREAD:
        return len(vectors) > 1
    return min(vectors.shape) >= 16 and effective_rank(vectors - vectors.mean(0)) < COLLAPSED_RANK


def judge(evaluation: Evaluation) -> dict[str, Any]:
    """The first evaluator that scores by class decides."""
    vectors = [train.vectors for train, _ in evaluation.sets]
    collapsed, worse = is_collapsed(vectors[0]), False
    if deciding := next((name for name in evaluation.by_class if numbers_of(evaluation.results[name])), None):
        summary, worse = _by_score(deciding, evaluation.results[deciding])
    else:
        summary = _by_rank(vectors) + ("" if collapsed else ", and have not collapsed")
    if collapsed:
        summary = f"The encoder has collapsed: it gives all images nearly the same features. {summary}"
    flags = {"collapsed": collapsed, "worse": worse, "spread": spread(vectors[0].nan_to_num()).item()}
    return {"summary": f"{summary}.", **flags, "notes": evaluation.notes}


def _by_score(name: str, scores: Scores) -> tuple[str, bool]:
    metric, value = next(iter(numbers_of(scores).items()))
    start, now = scores.get("untrained", {}).get(metric), shown(metric, value)
    images = f"on {scores['settings']['val_images']:,} images"
    if start is None:
        return f"{name} {metric} is {now}, {images}", False
    better = "worse" if value < start else "no better" if value == start else "better"
    change = f"{name} {metric} went from {shown(metric, start)} to {now}"
    return f"The encoder is {better} than it started: {change}, {images}", value < start


def _by_rank(vectors: list[Tensor]) -> str:
    rank, *start = (effective_rank(part.nan_to_num()) for part in vectors)
    before = f" ({start[0]:.1f} at the start)" if start else ""
    return f"With no labels to score by: the features use {rank:.1f} of {vectors[0].shape[1]} dimensions{before}"
