"""Read and word the scores in a results.json, of either format."""

from collections.abc import Iterator
from typing import Any

from ssltk import console

TRAINED, START, CONTROL = "trained", "start", "control"
"""The last is the start with all that the run does besides learning: its size, BatchNorm's statistics, whitening."""
RESERVED = ("format", "verdict", "run", "baselines")
"""The keys of results.json that are no evaluator's."""
SHARES = ("top1", "top5", "across_domains", "map", "precision", "own_domain", "chance", "miou")
MOST_DOMAINS_ON_A_LINE = 8


def numbers_of(scores: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in scores.items() if isinstance(value, int | float)}


def formatted(metric: str | None, value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.1%}" if metric in SHARES else f"{value:.3g}"


def formatted_change(metric: str | None, change: float) -> str:
    """Of a share, in points."""
    return f"{100 * change:+.1f}" if metric in SHARES else f"{change:+.3g}"


def score_tables(results: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each evaluator's scores, with one entry a layer if it had several."""
    for name, scores in results.items():
        if name in RESERVED:
            continue
        if "layers" in scores:
            yield from ((f"{name} {layer}", part) for layer, part in scores["layers"].items())
        else:
            yield name, scores


def start_name(results: dict[str, Any]) -> str:
    """Format 1 does not record whether the start was pretrained."""
    start = results["verdict"].get("start")
    if not start:
        return "start"
    return f"pretrained at {start['size']} px" if start["pretrained"] else "untrained"


def advice_in(results: dict[str, Any]) -> str | None:
    """Which encoder to use, where there is a pretrained start or a baseline to choose instead."""
    verdict = results["verdict"]
    return verdict.get("advice") if "baselines" in results or verdict.get("start", {}).get("pretrained") else None


def announce(results: dict[str, Any]) -> None:
    verdict = results["verdict"]
    console.say("verdict", verdict["summary"])
    if advice := advice_in(results):
        console.say("best", advice)
    for name, scores in score_tables(results):
        if numbers_of(scores):
            console.say(name, _line(scores, start_name(results)))
    for name, baseline in results.get("baselines", {}).items():
        headlines = [f"{key} {_headline(scores)}" for key, scores in baseline.items() if numbers_of(scores)]
        console.say("baseline", f"{name} at {verdict['baselines'][name]['size']} px: {', '.join(headlines)}")
    for note in verdict["notes"]:
        console.say("note", note)


def _headline(scores: dict[str, Any]) -> str:
    metric, value = next(iter(numbers_of(scores).items()))
    return f"{metric} {formatted(metric, value)}"


def _line(scores: dict[str, Any], start: str) -> str:
    numbers, before = numbers_of(scores), scores.get("untrained", {})
    headline, parts = next(iter(numbers)), []
    for metric, value in numbers.items():
        parts.append(f"{metric} {formatted(metric, value)}")
        if metric in (headline, "across_domains") and metric in before:
            control = scores.get(CONTROL, {}).get(metric)
            also = "" if control is None else f", {CONTROL} {formatted(metric, control)}"
            parts[-1] += f" ({start} {formatted(metric, before[metric])}{also})"
    domains = [f"{domain} {formatted(headline, part.get(headline))}" for domain, part in scores["domains"].items()]
    if 0 < len(domains) <= MOST_DOMAINS_ON_A_LINE:
        return f"{', '.join(parts)}; {', '.join(domains)}"
    return ", ".join(parts)
