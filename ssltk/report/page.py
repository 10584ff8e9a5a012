"""report.html: one page that needs no network."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ssltk.contracts.batch import View
from ssltk.contracts.terms import Scatter
from ssltk.data.skipping import Skipped
from ssltk.evaluation.extraction import Extracted, Tap
from ssltk.evaluation.results import SHARES, numbers_of, score_tables, shown
from ssltk.evaluation.scoring import Evaluation, describe
from ssltk.evaluators.nearest import nearest
from ssltk.report import plots
from ssltk.report.rendering import render
from ssltk.report.tsne import tsne
from ssltk.runs import RunFolder

MOST_SKIPPED, MOST_IN_LEGEND, MOST_CURVES, MOST_DOMAINS = 200, 20, 48, 12
QUERIES, NEIGHBOURS, EXAMPLES = 8, 8, 10
FEWEST_TO_MAP = 10


def write_report(
    folder: RunFolder,
    results: dict[str, Any],
    evaluation: Evaluation,
    metrics: list[dict[str, float]],
    views: dict[str, View],
    scatters: Sequence[Scatter],
    skipped: Skipped,
) -> None:
    domains = list(dict.fromkeys(name for _, scores in score_tables(results) for name in scores["domains"]))
    render(
        "report.html",
        folder.report,
        title=folder.path.name,
        verdict=results["verdict"],
        run=results["run"],
        domains=domains[:MOST_DOMAINS],
        more_domains=len(domains) > MOST_DOMAINS,
        scores=list(_score_rows(results, domains[:MOST_DOMAINS])),
        figures={name: plots.figure_url(figure) for name, figure in evaluation.figures.items()},
        curves=list(islice(_curves(metrics), MOST_CURVES)),
        views={
            name: [_thumbnail(pixels) for pixels in view.pixels[:EXAMPLES]] for name, view in islice(views.items(), 10)
        },
        maps=list(_maps(evaluation, scatters)),
        neighbours=_neighbours(evaluation.shown),
        skipped=list(islice(skipped.reasons.items(), MOST_SKIPPED)),
        recipe=folder.recipe.read_text(encoding="utf-8"),
    )


def _score_rows(results: dict[str, Any], domains: list[str]) -> Iterator[dict[str, Any]]:
    for name, scores in score_tables(results):
        start = scores.get("untrained", {})
        for metric, value in numbers_of(scores).items():
            before = start.get(metric)
            change = (
                ""
                if before is None
                else f"{100 * (value - before):+.1f}"
                if metric in SHARES
                else f"{value - before:+.3g}"
            )
            by_domain = [
                [shown(metric, part.get("domains", {}).get(domain, {}).get(metric)) for part in (scores, start)]
                for domain in domains
            ]
            yield {
                "name": name,
                "metric": metric,
                "cells": [shown(metric, value), shown(metric, before), change],
                "domains": by_domain,
            }


def _curves(metrics: list[dict[str, float]]) -> Iterator[dict[str, Any]]:
    """The parts of a term, such as its multipliers for each domain, share a plot."""
    names = [name for name in dict.fromkeys(name for line in metrics for name in line) if name != "step"]
    for name in (name for name in names if name.rpartition("/")[0] not in names or not name[-1].isdigit()):
        parts = [other for other in names if other.startswith(f"{name}/") and other[len(name) + 1 :].isdigit()] or [
            name
        ]
        lines = [[(line["step"], line[part]) for line in metrics if part in line] for part in parts[:MOST_IN_LEGEND]]
        legend = _legend([part.rpartition("/")[2] for part in parts]) if parts != [name] else []
        yield {"title": name, "url": plots.curves([tuple(zip(*line, strict=True)) for line in lines]), "legend": legend}  # type: ignore[misc]


def _thumbnail(pixels: Tensor) -> str:
    small = F.interpolate(pixels[None].float(), min(pixels.shape[-1], 96), mode="bilinear", antialias=True)
    return plots.picture_url((small[0].clamp(0, 1) * 255).round().byte().cpu().numpy())


def _maps(evaluation: Evaluation, scatters: Sequence[Scatter]) -> Iterator[dict[str, Any]]:
    rows, names = list(evaluation.shown.thumbnails), evaluation.sets[0][0]
    if len(rows) >= FEWEST_TO_MAP:
        points = tsne(evaluation.shown.plain(Tap())[rows])
        known = describe([evaluation.shown.records[row] for row in rows], names.class_names, names.domain_names)
        colourings = [("class", known.labels, known.class_names), ("domain", known.domains, known.domain_names)]
        present = [
            (f"Features, by {kind}", groups, legend) for kind, groups, legend in colourings if (groups >= 0).any()
        ]
        for title, groups, legend in present or [("Features", torch.zeros_like(known.labels), ())]:
            yield {"title": title, "url": plots.scatter(points, groups.tolist()), "legend": _legend(legend)}
    for item in (item for item in scatters if len(item.points) >= FEWEST_TO_MAP):
        yield {
            "title": item.title,
            "url": plots.scatter(tsne(item.points), item.groups.tolist()),
            "legend": _legend(item.names),
        }


def _legend(names: Sequence[str]) -> list[tuple[str, str]]:
    return [(name, plots.colour(index)) for index, name in enumerate(names)] if len(names) <= MOST_IN_LEGEND else []


def _neighbours(images: Extracted) -> list[list[dict[str, str]]]:
    """Among the images that have thumbnails. Each row begins with its query."""
    rows = list(images.thumbnails)
    vectors = images.plain(Tap())[rows]
    queries = torch.linspace(0, len(rows) - 1, min(QUERIES, len(rows))).long()
    found = nearest(vectors, vectors[queries], NEIGHBOURS + 1)[1]

    def cell(index: int) -> dict[str, str]:
        record = images.records[rows[index]]
        url = plots.picture_url(images.thumbnails[rows[index]].numpy())
        return {
            "url": url,
            "name": record.path or record.key,
            "label": record.label or "",
            "domain": record.domain or "",
        }

    return [
        [cell(index) for index in [query, *(other for other in others if other != query)][: NEIGHBOURS + 1]]
        for query, others in zip(queries.tolist(), found.tolist(), strict=True)
    ]
