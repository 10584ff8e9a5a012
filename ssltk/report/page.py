"""report.html: one page that needs no network."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torchvision.transforms.functional import to_pil_image

from ssltk import files
from ssltk.contracts.batch import View
from ssltk.contracts.terms import Scatter
from ssltk.data.bands import Bands
from ssltk.data.records import Record, in_order
from ssltk.data.unreadable import Skipped
from ssltk.evaluation.pictures import Pictures
from ssltk.evaluation.results import advice_in, score_tables, start_name
from ssltk.inference.neighbours import nearest
from ssltk.report import plots, tables
from ssltk.report.html import render
from ssltk.report.tsne import tsne
from ssltk.runs import RunFolder

MOST_SKIPPED, MOST_IN_LEGEND, MOST_CURVES, MOST_DOMAINS, MOST_VIEWS = 200, 20, 48, 12, 10
QUERIES, NEIGHBOURS, EXAMPLES = 8, 8, 10
FEWEST_TO_MAP = 10
LOGS = {
    "loss": "The weighted sum of the terms.",
    "spread": "How far a batch's features lie apart: 1 for points all over a sphere, and near 0 for a collapse.",
    "lr": "The learning rate.",
    "data_wait": "The share of the time spent waiting for images.",
}


def write_report(
    folder: RunFolder,
    results: dict[str, Any],
    pictures: Pictures,
    metrics: list[dict[str, float]],
    views: dict[str, View],
    scatters: Sequence[Scatter],
    skipped: Skipped,
    meanings: dict[str, str],
) -> None:
    domains = list(dict.fromkeys(name for _, scores in score_tables(results) for name in scores["domains"]))
    classes = None
    if pictures.classified:
        evaluator, measurement = pictures.classified
        classes = tables.class_table(evaluator, measurement, results[evaluator].get("untrained", {}).get("classes", {}))
    page = render(
        "report.html",
        title=folder.path.name,
        verdict=results["verdict"],
        advice=advice_in(results),
        run=results["run"],
        start=start_name(results),
        baselines=[(name, baseline["size"]) for name, baseline in results["verdict"].get("baselines", {}).items()],
        domains=domains[:MOST_DOMAINS],
        more_domains=len(domains) > MOST_DOMAINS,
        scores=list(tables.score_rows(results, domains[:MOST_DOMAINS])),
        classes=classes,
        figures={name: plots.figure_url(figure) for name, figure in pictures.figures.items()},
        curves=list(islice(_curves(metrics), MOST_CURVES)),
        meanings=LOGS | meanings,
        views={name: _examples(view, pictures.bands) for name, view in islice(views.items(), MOST_VIEWS)},
        maps=list(_maps(pictures, scatters)),
        neighbours=_neighbours(pictures),
        skipped=list(islice(skipped.reasons.items(), MOST_SKIPPED)),
        recipe=folder.recipe.read_text(encoding="utf-8"),
    )
    files.write_text(folder.report, page)


def _curves(metrics: list[dict[str, float]]) -> Iterator[dict[str, Any]]:
    """The numbered parts of a log, such as a term's multipliers for each domain, share its plot."""
    names = [name for name in dict.fromkeys(name for line in metrics for name in line) if name != "step"]
    parts: dict[str, list[str]] = {}
    for name in names:
        whole, _, number = name.rpartition("/")
        if whole in names and number.isdigit():
            parts.setdefault(whole, []).append(name)
        else:
            parts.setdefault(name, [])
    for title, numbered in parts.items():
        drawn = numbered[:MOST_IN_LEGEND] or [title]
        logged = {name: [line for line in metrics if name in line] for name in drawn}
        series = [([x["step"] for x in lines], [x[name] for x in lines]) for name, lines in logged.items()]
        legend = _legend([name.rpartition("/")[2] for name in numbered])
        yield {"title": title, "url": plots.curves(series), "legend": legend}


def _examples(view: View, bands: Bands) -> list[str]:
    """Hidden patches are grey."""
    pixels = bands.picture(view.pixels[:EXAMPLES].detach().float().cpu())
    if view.mask is not None:
        side = round(view.mask.shape[1] ** 0.5)
        hidden = F.interpolate(view.mask[:EXAMPLES].cpu().float().view(-1, 1, side, side), pixels.shape[-1])
        pixels = pixels.masked_fill(hidden.bool(), 128)
    small = F.interpolate(pixels, min(pixels.shape[-1], 96), mode="bilinear", antialias=True)
    return [plots.picture_url(to_pil_image(image)) for image in small]


def _maps(pictures: Pictures, scatters: Sequence[Scatter]) -> Iterator[dict[str, Any]]:
    if len(pictures.shown.records) >= FEWEST_TO_MAP:
        points = tsne(pictures.shown.vectors)
        colourings = {
            "class": [record.classes[0] if record.classes else None for record in pictures.shown.records],
            "domain": [record.domain for record in pictures.shown.records],
        }
        maps = [_coloured(points, kind, names) for kind, names in colourings.items() if any(names)]
        yield from maps or [{"title": "Features", "url": plots.scatter(points, [0] * len(points)), "legend": []}]
    for item in scatters:
        if len(item.points) >= FEWEST_TO_MAP:
            url = plots.scatter(tsne(item.points), item.groups.tolist())
            yield {"title": item.title, "url": url, "legend": _legend(item.names)}


def _coloured(points: np.ndarray, kind: str, names: list[str | None]) -> dict[str, Any]:
    """Each colour stands for one name. The rarest names share grey with the images that have none."""
    counts = Counter(name for name in names if name)
    coloured = in_order(name for name, _ in counts.most_common(MOST_IN_LEGEND))
    groups = [coloured.index(name) if name in coloured else -1 for name in names]
    legend = _legend(coloured)
    if -1 in groups:
        legend.append((f"no {kind}" if len(counts) == len(coloured) else "others", plots.UNKNOWN))
    return {"title": f"Features, by {kind}", "url": plots.scatter(points, groups), "legend": legend}


def _legend(names: Sequence[str]) -> list[tuple[str, str]]:
    return [(name, plots.colour(index)) for index, name in enumerate(names)] if len(names) <= MOST_IN_LEGEND else []


def _neighbours(pictures: Pictures) -> list[list[dict[str, str]]]:
    """Each row begins with its query, which has a label if any image has."""
    records, vectors = pictures.shown.records, pictures.shown.vectors
    rows = [row for row, record in enumerate(records) if record.classes] or range(len(records))
    queries = [rows[place] for place in torch.linspace(0, len(rows) - 1, min(QUERIES, len(rows))).long()]
    found = nearest(vectors, vectors[queries], NEIGHBOURS + 1)[1]
    lines = [
        [records[row] for row in [query, *(other for other in others if other != query)][: NEIGHBOURS + 1]]
        for query, others in zip(queries, found.tolist(), strict=True)
    ]
    thumbnails = iter(pictures.thumbnails([record for line in lines for record in line]))

    def cell(record: Record) -> dict[str, str]:
        return {
            "url": plots.picture_url(next(thumbnails)),
            "name": record.path or record.key,
            "label": ", ".join(record.classes),
            "domain": record.domain or "",
        }

    return [[cell(record) for record in line] for line in lines]
