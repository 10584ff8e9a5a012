"""The report's tables: the scores, and the classes with their confusion matrix."""

from collections.abc import Iterator
from typing import Any

import torch

from ssltk.evaluation.measurement import Measurement
from ssltk.evaluation.results import CONTROL, formatted, formatted_change, numbers_of, score_tables

MOST_CLASSES = 24
RIGHT, WRONG = "44, 138, 68", "197, 58, 43"


def score_rows(results: dict[str, Any], domains: list[str]) -> Iterator[dict[str, Any]]:
    for name, scores in score_tables(results):
        start = scores.get("untrained", {})
        baselines = [part.get(name.partition(" ")[0], {}) for part in results.get("baselines", {}).values()]
        for place, (metric, value) in enumerate(numbers_of(scores).items()):
            before = start.get(metric)
            change = "" if before is None else formatted_change(metric, value - before)
            ends = scores.get("interval") if place == 0 else None
            interval = " to ".join(formatted_change(metric, end) for end in ends or ())
            yield {
                "name": name,
                "metric": metric,
                "trained": formatted(metric, value),
                "cells": [
                    formatted(metric, before),
                    *(
                        [formatted(metric, scores.get(CONTROL, {}).get(metric))]
                        if CONTROL in results["verdict"]
                        else []
                    ),
                    change,
                    interval,
                    *(formatted(metric, x.get(metric)) for x in baselines),
                ],
                "domains": [
                    [formatted(metric, part.get("domains", {}).get(domain, {}).get(metric)) for part in (scores, start)]
                    for domain in domains
                ],
            }


def class_table(evaluator: str, measurement: Measurement, start: dict[str, Any]) -> dict[str, Any]:
    """`start` holds the start's scores for each class."""
    assert measurement.predictions is not None
    names, scored = measurement.images.class_names, measurement.predictions >= 0
    labels, predictions = measurement.images.labels[scored], measurement.predictions[scored]
    present = labels.unique()
    mistakes = labels[labels != predictions].bincount(minlength=len(names))[present]
    chosen = present[mistakes.argsort(descending=True, stable=True)[:MOST_CLASSES]].sort().values
    more = bool(len(present) > len(chosen) or not torch.isin(predictions, chosen).all())
    rows = []
    for place, label in enumerate(chosen.tolist()):
        taken_for = predictions[labels == label].bincount(minlength=len(names))
        counts, total = taken_for[chosen].tolist(), int(taken_for.sum())
        if more:
            counts.append(total - sum(counts))
        rows.append(
            {
                "name": names[label],
                "images": f"{total:,}",
                "trained": formatted("top1", counts[place] / total),
                "start": formatted("top1", start.get(names[label], {}).get("top1")),
                "cells": [(count, _shade(count / total, column == place)) for column, count in enumerate(counts)],
            }
        )
    return {"evaluator": evaluator, "rows": rows, "other": more, "more": len(present) > len(chosen)}


def _shade(share: float, right: bool) -> str:
    return f"rgba({RIGHT if right else WRONG}, {0.65 * share**0.5:.2f})"
