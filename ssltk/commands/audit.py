"""`ssltk audit`: what is amiss in a collection, as a table and as a page of pictures."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ssltk import console
from ssltk.commands.embedder import check_finite, embedding
from ssltk.commands.outputs import Output
from ssltk.commands.settings import Settings
from ssltk.commands.spreadsheets import write_table
from ssltk.data.records import Record
from ssltk.data.sources import layouts, splits
from ssltk.errors import UserError
from ssltk.inference.card import ModelName
from ssltk.inference.forward import Tap
from ssltk.inference.neighbours import among
from ssltk.recipe.reader import Overrides
from ssltk.tasks import audit as task

ORDER_OF_SPLITS = ("train", "unlabelled", None, "val", "test")


@dataclass(frozen=True, repr=False)
class Audit:
    groups: list[list[str]]
    """Of duplicates, the largest first. The first key of each is the one to keep."""
    leaks: list[tuple[str, str]]
    """An image, and its duplicate in an earlier split."""
    outliers: list[str]
    """The oddest first."""
    doubted: dict[str, str]
    """The class that each seems to be, the most doubtful first."""

    def __repr__(self) -> str:
        return f"Audit({', '.join(f'{len(found):,} {name}' for name, found in vars(self).items())})"


def audit(
    model: ModelName,
    source: Any,
    out: str | os.PathLike[str] | None = None,
    *,
    layer: str = "features",
    overrides: Overrides = (),
) -> Audit:
    """Find duplicates, leaks between splits, outliers and doubtful labels. No file of the source is changed.

    `out` names a CSV file of `key,problem,score,other`. A page that shows the images is written beside it.
    """
    table = None if out is None else Output.checked(out, ".csv", "audit")
    page = table and Output.checked(table.path.with_suffix(".html"), ".html", "audit")
    settings = Settings(model, overrides)
    images = settings.open(source)
    with embedding(settings, images, Tap(layer)) as embedder:
        found = embedder.embed_source(images)
        check_finite(found)
        in_split, labelled = _splits_and_labels(settings, source, found.records)
        records = [_with_labels_of(labelled.get(record.key), record) for record in found.records]
        names = sorted(set(in_split), key=lambda name: (ORDER_OF_SPLITS.index(splits.role_of(name)), name))
        numbers, unseen = [names.index(name) for name in in_split], ~among(settings.card.trained_labels, found)
        findings = task.audit(replace(found, records=records), numbers, unseen, embedder.model.device)

    rows = [
        (
            records[x.row].key,
            x.kind,
            x.score,
            records[x.other].classes[0] if x.kind == "label" else records[x.other].key,
        )
        for x in findings.problems
    ]
    summary = _summary(findings, Counter(in_split), any(record.classes for record in records))
    for name, text in [*summary.items(), *(("note", note) for note in findings.notes)]:
        console.say(name, text)
    if table and page:
        from ssltk.report.audit import audit_page  # Matplotlib is slow to import.

        write_table(table, ("key", "problem", "score", "other"), rows)
        page.write_text(audit_page(findings, records, in_split, summary, images, embedder.model.bands))
        console.say("wrote", f"{table.path}, and the pictures in {page.path}")
    return Audit(
        [[records[row].key for row in group] for group in findings.groups],
        [(key, other) for key, kind, _, other in rows if kind == "leak"],
        [key for key, kind, _, _ in rows if kind == "outlier"],
        {key: other for key, kind, _, other in rows if kind == "label"},
    )


def _splits_and_labels(settings: Settings, spec: Any, records: Sequence[Record]) -> tuple[list[str], dict[str, Record]]:
    """Each image's split, by its folder, its shard's name or a table's column. And by key, the records with labels."""
    places = [(*layouts.folder_of(x.path or x.key), *_names_around(x)) for x in records]
    folders = layouts.split_names(layouts.folder_of(x.path or x.key) for x in records)
    named = folders | layouts.split_names(map(_names_around, records))
    in_split = [next((part for part in place if part in named), "") for place in places]
    try:
        if folders and isinstance(spec, str | os.PathLike) and "#" not in str(spec) and not records[0].path:
            spec = f"{os.fspath(spec)}#{','.join(sorted(folders))}"
        labelled = {
            record.key: record.without_content() for record in settings.open(spec, labelled=True, split=None).records()
        }
        if not named:
            in_split = _by_column(settings, spec, records)
    except UserError as error:
        console.say("note", f"the labels are not checked: {error}")
        return in_split, {}
    return in_split, labelled


def _names_around(record: Record) -> tuple[str, ...]:
    """Of its domain, or the word for a split in that of its shard."""
    name = record.domain or splits.word_in(os.path.basename(record.shard or ""))
    return (name,) if name else ()


def _by_column(settings: Settings, spec: Any, records: Sequence[Record]) -> list[str]:
    training = settings.open(spec, labelled=True)
    if not any(part.other_splits for part in training.parts):
        return [""] * len(records)
    sets = {"train": training} | (
        {"val": settings.open(spec, labelled=True, split="val")} if training.has_validation_split else {}
    )
    found = {record.key: name for name, source in sets.items() for record in source.records()}
    return [found.get(record.key, "test") for record in records]


def _with_labels_of(labelled: Record | None, record: Record) -> Record:
    return replace(record, label=labelled.label, labels=labelled.labels) if labelled else record


def _summary(findings: task.Findings, sizes: Counter[str], has_labels: bool) -> dict[str, str]:
    counts = Counter(problem.kind for problem in findings.problems)
    spare, names = counts["duplicate"] + counts["leak"], ", ".join(name or "(none)" for name in sizes)
    return {
        "duplicates": f"{spare:,} of the {sizes.total():,} images repeat another, in {len(findings.groups):,} groups",
        "leaks": f"{counts['leak']:,} between {names}"
        if len(sizes) > 1
        else "not looked for: the source has no splits",
        "labels": f"{counts['label']:,} doubtful" if has_labels else "not checked: the source has none",
        "outliers": f"{counts['outlier']:,}",
    }
