"""`ssltk compare`: runs that differ only in their seed become one column, with a mean and a spread."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from ssltk import console, urls
from ssltk.commands.outputs import Output
from ssltk.evaluation.results import SHARES, numbers_of, score_tables
from ssltk.recipe.differences import significant
from ssltk.report import plots
from ssltk.report.html import render
from ssltk.runs import RunFolder, read_metrics


@dataclass(frozen=True)
class Scored:
    """The images behind a run's verdict."""

    count: int
    identity: str | None
    """Of those that it was given. Each encoder may find a few other near-duplicates among them. Format 1 has none."""

    @classmethod
    def of(cls, results: dict[str, Any]) -> "Scored":
        verdict = results["verdict"]
        counts = (scores["settings"]["val_images"] for _, scores in score_tables(results))
        return cls(verdict["images"] if "images" in verdict else next(counts, 0), verdict.get("scored"))


@dataclass
class Group:
    options: dict[str, Any]
    scored: Scored
    folders: list[RunFolder] = field(default_factory=list)
    outcomes: Counter[str] = field(default_factory=Counter)
    scores: dict[tuple[str, str], list[float]] = field(default_factory=lambda: defaultdict(list))

    @property
    def name(self) -> str:
        others = len(self.folders) - 1
        return f"{self.folders[0]} +{others}" if others else str(self.folders[0])

    @property
    def verdicts(self) -> str:
        if len(self.outcomes) == 1:
            return next(iter(self.outcomes))
        return ", ".join(f"{count} {outcome}" for outcome, count in self.outcomes.most_common())

    def add(self, folder: RunFolder, results: dict[str, Any]) -> None:
        self.folders.append(folder)
        self.outcomes[results["verdict"].get("outcome", "-")] += 1
        for label, metric, value in _figures(results):
            if value is not None:
                self.scores[label, metric].append(value)


def mean_and_spread(values: Sequence[float], metric: str = "top1") -> str:
    """The spread is the sample standard deviation. Shares are in percent."""
    scale, style = (100, ".1f") if metric in SHARES else (1, ".3g")
    spread = f" ± {scale * stdev(values):{style}}" if len(values) > 1 else ""
    return f"{scale * fmean(values):{style}}{spread}" if values else "-"


def compare(runs: Sequence[Path], page: Path) -> None:
    output = Output.checked(page, ".html", "compare")
    groups = _grouped([RunFolder(path) for path in dict.fromkeys(path.resolve() for path in runs)])
    names = [group.name for group in groups]
    scores = {
        "runs": [str(len(group.folders)) for group in groups],
        "verdict": [group.verdicts for group in groups],
        "images scored": [f"{group.scored.count:,}" for group in groups],
    }
    for label, metric in dict.fromkeys(key for group in groups for key in group.scores):
        scores[label] = [mean_and_spread(group.scores.get((label, metric), []), metric) for group in groups]
    keys = dict.fromkeys(key for group in groups for key in group.options)
    options = {key: [group.options.get(key, "-") for group in groups] for key in keys}
    options = {key: cells for key, cells in options.items() if len(set(cells)) > 1}
    notes = list(_notes(groups))

    _print_table([[label, *cells] for label, cells in [("", names), *scores.items(), *options.items()]])
    for note in notes:
        console.say("note", note)
    losses = [[line for line in read_metrics(group.folders[0].metrics) if "loss" in line] for group in groups]
    series = [([line["step"] for line in lines], [line["loss"] for line in lines]) for lines in losses]
    text = render(
        "comparison.html",
        title="Comparison",
        names=names,
        notes=notes,
        scores=scores,
        options=options,
        curve=plots.curves(series, (6.0, 2.6)) if all(losses) else None,
        legend=[(name, plots.colour(index)) for index, name in enumerate(names)],
    )
    output.write_text(text)
    console.say("page", str(page))


def _grouped(folders: list[RunFolder]) -> list[Group]:
    groups: dict[tuple[object, ...], Group] = {}
    for folder in folders:
        results = folder.read_results()
        options, scored = _options(folder, results), Scored.of(results)
        groups.setdefault((*sorted(options.items()), scored.identity or scored.count), Group(options, scored)).add(
            folder, results
        )
    return list(groups.values())


def _options(folder: RunFolder, results: dict[str, Any]) -> dict[str, str]:
    """All that makes a run another method: its recipe but for the seed, and its plugins' code."""
    table = folder.stored().table
    options = significant(table)
    options.pop("train.seed", None)
    if "plugins" in results["run"]:
        options |= {f"plugin {name}": digest[:10] for name, digest in results["run"]["plugins"].items()}
    elif table.get("plugins"):  # Format 1 recorded no code.
        options["plugins"] = table["plugins"]
    texts = {key: x if isinstance(x, str) else json.dumps(x, ensure_ascii=False) for key, x in options.items()}
    return {key: urls.cleaned(text) for key, text in texts.items()}


def _figures(results: dict[str, Any]) -> Iterator[tuple[str, str, float | None]]:
    """Each row's label, metric and value."""
    for name, scores in score_tables(results):
        if metric := next(iter(numbers_of(scores)), None):
            yield f"{name} {metric}", metric, scores[metric]
            yield f"{name} start", metric, scores.get("untrained", {}).get(metric)
            yield f"{name} across_domains", "across_domains", scores.get("across_domains")
            for domain, part in scores["domains"].items():
                yield f"{name} {metric}: {domain}", metric, part.get(metric)
            for baseline, part in results.get("baselines", {}).items():
                yield f"{name} {metric} of {baseline}", metric, part.get(name, {}).get(metric)


def _notes(groups: list[Group]) -> Iterator[str]:
    scored = [group for group in groups if group.scored.count]
    identities = {group.scored.identity for group in scored} - {None}
    known = all(group.scored.identity for group in scored)
    if len(identities) > 1 or (not known and len({group.scored.count for group in scored}) > 1):
        counts = ", ".join(f"{group.name} on {group.scored.count:,}" for group in scored)
        yield (
            f"these runs were scored on different images ({counts}), so their scores cannot be compared. "
            "Score them on one set with ssltk eval"
        )


def _print_table(rows: list[list[str]]) -> None:
    rows = [[console.printable(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
