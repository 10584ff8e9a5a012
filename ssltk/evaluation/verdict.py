"""Say whether the encoder is any good, and which one to use."""

import hashlib
from collections.abc import Mapping
from itertools import compress
from typing import Any

from torch import Tensor

from ssltk.evaluation.measurement import Measurement
from ssltk.evaluation.paired import Comparison, compare
from ssltk.evaluation.results import CONTROL, SHARES, START, TRAINED, formatted, formatted_change
from ssltk.evaluators.rankme import effective_rank
from ssltk.layers import spread

COLLAPSED_SPREAD, COLLAPSED_RANK, COLLAPSED_SHARE = 0.01, 2.0, 0.1
OPENINGS = {
    "better": "The encoder is better than it started",
    "worse": "The encoder is worse than it started",
    "unclear": "The change from the start is unclear",
}
OPENINGS_AGAINST_THE_CONTROL = OPENINGS | {"worse": "Training did harm", "unclear": "What training adds is unclear"}
CALLED = {TRAINED: "the trained encoder", START: "the start", CONTROL: "the control"}
ByEncoder = Mapping[str, Measurement]


def judge(
    by_class: Mapping[str, ByEncoder], vectors: Tensor, start: Tensor | None, unscored: str, rounding: float = 0
) -> dict[str, Any]:
    """The first evaluator in `by_class` decides. `vectors` and `start` are features, and `unscored` says what lacks.

    `rounding` is the relative error of features that were not computed in float32.
    """
    verdict: dict[str, Any] = {"summary": "", "outcome": "unscored", "interval": None, "images": 0, "best": TRAINED}
    notes: list[str] = []
    if by_class:
        verdict |= _by_scores(by_class, notes)
    else:
        verdict["summary"] = f"{unscored}: {_ranks(vectors, start)}"
    worse = verdict["outcome"] == "worse"
    # An encoder that learnt a few classes well has few dimensions left, and is none the worse for it.
    collapsed = is_constant(vectors) or (verdict["outcome"] != "better" and has_lost_its_rank(vectors, start, rounding))
    if collapsed:
        cause = "it gives all images nearly the same features"
        if by_class and not is_constant(vectors):
            cause = _ranks(vectors, start, centred=True)
        verdict |= {"outcome": "collapsed", "summary": f"The encoder has collapsed: {cause}. {verdict['summary']}"}
        verdict["best"] = TRAINED if start is None else START
    elif not by_class:
        verdict["summary"] += ", and have not collapsed"
    if by_class:
        verdict |= _choose(*next(iter(by_class.items())), collapsed)
    verdict["summary"] += "."
    return verdict | {"collapsed": collapsed, "worse": worse, "spread": _spread(vectors), "notes": notes}


def is_constant(vectors: Tensor) -> bool:
    return len(vectors) > 1 and (not vectors.isfinite().all() or _spread(vectors) < COLLAPSED_SPREAD)


def has_lost_its_rank(vectors: Tensor, start: Tensor | None = None, rounding: float = 0) -> bool:
    """Whether the features vary along hardly more than one direction, or along a tenth of those of the start."""
    if min(vectors.shape) < 16:
        return False
    rank = _rank(vectors, centred=True, rounding=rounding)
    return rank < COLLAPSED_RANK or (start is not None and rank < COLLAPSED_SHARE * _rank(start, centred=True))


def _by_scores(by_class: Mapping[str, ByEncoder], notes: list[str]) -> dict[str, Any]:
    (name, deciding), *others = by_class.items()
    trained = deciding[TRAINED]
    facts = {"images": trained.count, "evaluator": name, "metric": trained.metric, "scored": _identity(trained)}
    facts["groups"] = groups = len(trained.groups.unique())
    images = f"on {trained.count:,} images" + f" in {groups:,} groups" * (groups < trained.count)
    if START not in deciding:
        summary = f"{name} {trained.metric} is {formatted(trained.metric, trained.headline)}, {images}"
        return facts | {"summary": summary, "outcome": "unclear"}
    rival, change = _against_the_untrained(deciding)
    opening = (OPENINGS if rival == START else OPENINGS_AGAINST_THE_CONTROL)[change.outcome]
    summary = f"{opening}: {_went(name, deciding)} {images}{_margin(deciding, rival, change)}"
    for other, measurements in others:
        if START in measurements:
            its_rival, second = _against_the_untrained(measurements)
            detail = f"{_went(other, measurements)}{_margin(measurements, its_rival, second)}"
            if {change.outcome, second.outcome} == {"better", "worse"}:
                summary += f". But the evaluators disagree: {detail}"
            elif second.outcome != change.outcome:
                notes.append(f"the evaluators disagree, and by {other} the change is {second.outcome}: {detail}")
    interval = change.interval and list(change.interval)
    return facts | {"summary": summary, "outcome": change.outcome, "interval": interval, "against": rival}


def _against_the_untrained(measurements: ByEncoder) -> tuple[str, Comparison]:
    """Against the start or the control, whichever is ahead. To be better, it has to be better than both."""
    trained = measurements[TRAINED]
    sign = 1 if trained.evaluator.higher_is_better else -1
    changes = {key: compare(trained, measurements[key]) for key in (START, CONTROL) if key in measurements}
    rival = min(changes, key=lambda key: (changes[key].outcome == "better", sign * changes[key].difference))
    return rival, changes[rival]


def _choose(name: str, measurements: ByEncoder, collapsed: bool) -> dict[str, Any]:
    """The highest headline wins. A tie goes to an encoder that needed no training."""
    trained = measurements[TRAINED]
    rivals = {key: value for key, value in measurements.items() if key != TRAINED}
    if not rivals:
        return {}
    sign = 1 if trained.evaluator.higher_is_better else -1
    rival = max(rivals, key=lambda key: sign * rivals[key].headline)
    against = {key: compare(trained, value) for key, value in rivals.items()}
    best = TRAINED if sign * against[rival].difference > 1e-9 and not collapsed else rival
    first, second = (trained, rivals[rival]) if best == TRAINED else (rivals[rival], trained)
    other = rival if best == TRAINED else TRAINED
    advice = (
        f"{CALLED.get(best, best)}: {name} {trained.metric} {formatted(trained.metric, first.headline)}, "
        f"where {CALLED.get(other, other)} has {formatted(trained.metric, second.headline)}"
    )
    if against[rival].outcome == "unclear":
        advice += ", a gap that chance could give"
    baselines = {
        key: {"outcome": change.outcome, "interval": change.interval and list(change.interval)}
        for key, change in against.items()
        if key not in (START, CONTROL)
    }
    return {"best": best, "advice": advice, "baselines": baselines}


def _went(name: str, measurements: ByEncoder) -> str:
    metric = measurements[TRAINED].metric
    before, after = (formatted(metric, measurements[key].headline) for key in (START, TRAINED))
    return f"{name} {metric} went from {before} to {after}"


def _margin(measurements: ByEncoder, rival: str, change: Comparison) -> str:
    metric, margin = measurements[TRAINED].metric, "too few to test"
    if change.interval:
        low, high = (formatted_change(metric, value) for value in change.interval)
        margin = f"95% interval {low} to {high}{' points' * (metric in SHARES)}"
    if rival == START:
        return f" ({margin})"
    return (
        f", and the control has {formatted(metric, measurements[rival].headline)} with no training ({margin} from that)"
    )


def _identity(measurement: Measurement) -> str:
    """The same for runs that were given the same images to score, so that `compare` can tell those that were not."""
    splits = measurement.splits
    side = splits.in_val == splits.in_val[measurement.folds[0].val[0]]
    offered = side & splits.offered & splits.having(measurement.evaluator.needs)
    scored = sorted(compress(splits.keys, offered.tolist()))
    return hashlib.sha256(ascii(scored).encode()).hexdigest()[:12]


def _ranks(vectors: Tensor, start: Tensor | None, centred: bool = False) -> str:
    before = "" if start is None else f" ({_rank(start, centred):.1f} at the start)"
    return f"the features use {_rank(vectors, centred):.1f} of {vectors.shape[1]} dimensions{before}"


def _rank(vectors: Tensor, centred: bool, rounding: float = 0) -> float:
    """Directions that rounding alone would give do not count: noise has singular values up to s (√rows + √columns)."""
    vectors = vectors[:: len(vectors) // 5000 + 1].nan_to_num()
    noise = rounding * vectors.square().mean().sqrt().item() * sum(side**0.5 for side in vectors.shape)
    return effective_rank(vectors - vectors.mean(0) if centred else vectors, noise)


def _spread(vectors: Tensor) -> float:
    return spread(vectors.nan_to_num()).item()
