"""`ssltk compare`: runs that differ only in their seed become one row, with a mean and a spread."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from ssltk import console, files
from ssltk.errors import UserError
from ssltk.evaluation.results import SHARES, numbers_of, score_tables
from ssltk.recipe.differences import significant
from ssltk.report import plots
from ssltk.report.rendering import render
from ssltk.runs import RunFolder, read_metrics


@dataclass
class Group:
    options: dict[str, Any]
    folders: list[RunFolder] = field(default_factory=list)
    scores: dict[tuple[str, str], list[float]] = field(default_factory=lambda: defaultdict(list))

    def add(self, folder: RunFolder) -> None:
        self.folders.append(folder)
        for name, scores in score_tables(folder.read_results()):
            for metric, value in list(numbers_of(scores).items())[:1]:
                parts = {f"{name} {metric}": value, f"{name} untrained": scores.get("untrained", {}).get(metric)}
                parts |= {f"{name} {metric}: {domain}": part.get(metric) for domain, part in scores["domains"].items()}
                for label, number in parts.items():
                    self.scores[label, metric] += [] if number is None else [number]


def mean_and_spread(values: Sequence[float], metric: str = "top1") -> str:
    """The spread is the sample standard deviation. Shares are in percent."""
    scale, style = (100, ".1f") if metric in SHARES else (1, ".3g")
    spread = f" ± {scale * stdev(values):{style}}" if len(values) > 1 else ""
    return f"{scale * fmean(values):{style}}{spread}" if values else "-"


def compare(runs: Sequence[Path], page: Path) -> None:
    if page.suffix != ".html":
        raise UserError(f"--page {page} must end in .html.")
    files.check_writable(page)
    groups = _grouped([RunFolder(path) for path in dict.fromkeys(path.resolve() for path in runs)])
    keys = dict.fromkeys(key for group in groups for key in group.options)
    options = {key: [_text(group.options.get(key)) for group in groups] for key in keys}
    measured = dict.fromkeys(key for group in groups for key in group.scores)
    scores = {"runs": [str(len(group.folders)) for group in groups]}
    scores |= {key[0]: [mean_and_spread(group.scores.get(key, []), key[1]) for group in groups] for key in measured}
    differing = {key: cells for key, cells in options.items() if len(set(cells)) > 1}
    names = [str(group.folders[0]) + f" +{len(group.folders) - 1}" * (len(group.folders) > 1) for group in groups]

    rows = [[label, *cells] for label, cells in [("", names), *scores.items(), *differing.items()]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(console.printable("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()))
    losses = [read_metrics(group.folders[0].metrics) for group in groups]
    series = [([line["step"] for line in lines], [line["loss"] for line in lines]) for lines in losses]
    curve = plots.curves(series, (6.0, 2.6)) if all(losses) else None
    legend = [(name, plots.colour(index)) for index, name in enumerate(names)]
    render(
        "comparison.html",
        page,
        title="Comparison",
        names=names,
        scores=scores,
        options=differing,
        curve=curve,
        legend=legend,
    )
    console.say("page", str(page))


def _grouped(folders: list[RunFolder]) -> list[Group]:
    groups: dict[str, Group] = {}
    for folder in folders:
        folder.read_results()
        options = significant(folder.stored().table)
        options.pop("train.seed", None)
        groups.setdefault(json.dumps(options, sort_keys=True), Group(options)).add(folder)
    return list(groups.values())


def _text(value: Any) -> str:
    return "-" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
