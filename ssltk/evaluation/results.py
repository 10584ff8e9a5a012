"""Read and word the scores in a results.json."""

from collections.abc import Iterator
from typing import Any

from ssltk import console

SHARES = ("top1", "top5", "map", "precision", "own_domain", "chance")


def numbers_of(scores: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in scores.items() if isinstance(value, int | float)}


def shown(metric: str, value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}" if metric in SHARES else f"{value:.3g}"


def score_tables(results: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each evaluator's scores, with one entry a layer if it had several."""
    for name, scores in results.items():
        if name not in ("format", "verdict", "run"):
            yield from ((f"{name} {layer}", part) for layer, part in scores.get("layers", {}).items())
            if "layers" not in scores:
                yield name, scores


def announce(results: dict[str, Any]) -> None:
    console.say("verdict", results["verdict"]["summary"])
    for name, scores in score_tables(results):
        numbers, start = numbers_of(scores), scores.get("untrained", {})
        parts = [f"{metric} {shown(metric, value)}" for metric, value in numbers.items()]
        if not parts:
            continue
        headline = next(iter(numbers))
        if headline in start:
            parts[0] += f" (untrained {shown(headline, start[headline])})"
        domains = [f"{domain} {shown(headline, part.get(headline))}" for domain, part in scores["domains"].items()]
        console.say(name, ", ".join(parts) + (f"; {', '.join(domains)}" if 0 < len(domains) <= 8 else ""))
    for note in results["verdict"]["notes"]:
        console.say("note", note)
