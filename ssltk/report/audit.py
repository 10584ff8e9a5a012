"""The page of `ssltk audit`: each problem's images side by side."""

from collections.abc import Sequence

from ssltk.data.bands import Bands
from ssltk.data.records import Record
from ssltk.data.sources import Source
from ssltk.data.thumbnails import thumbnails
from ssltk.report.html import render
from ssltk.report.plots import picture_url
from ssltk.tasks.audit import Findings

MOST_SHOWN, MOST_IN_A_GROUP, SIDE = 100, 8, 112
ADVICE = {
    "Leaks": "The same picture lies in two splits, which makes a score too high.",
    "Duplicates": "The first of each group is the one to keep. Labels that differ within a group are marked.",
    "Doubtful labels": "On the left, the image and its label. On the right, one of the class that it seems to be.",
    "Outliers": "On the left, an image that is far from the others. On the right, the nearest of them.",
}


def audit_page(
    findings: Findings,
    records: Sequence[Record],
    splits: Sequence[str],
    summary: dict[str, str],
    source: Source,
    bands: Bands,
) -> str:
    def pairs(kind: str) -> list[list[int]]:
        return [[problem.row, problem.other] for problem in findings.problems if problem.kind == kind]

    sections = dict(zip(ADVICE, [pairs("leak"), findings.groups, pairs("label"), pairs("outlier")], strict=True))
    shown = list({row for lines in sections.values() for line in lines[:MOST_SHOWN] for row in line[:MOST_IN_A_GROUP]})
    pictures = thumbnails([records[row] for row in shown], source.records(), bands, SIDE)
    cells = {
        row: {
            "url": picture_url(picture),
            "name": records[row].path or records[row].key,
            "label": ", ".join(records[row].classes),
            "split": splits[row],
        }
        for row, picture in zip(shown, pictures, strict=True)
    }
    content = [
        {
            "title": title,
            "advice": ADVICE[title],
            "count": len(lines),
            "lines": [
                {
                    "cells": [cells[row] for row in line[:MOST_IN_A_GROUP]],
                    "more": max(len(line) - MOST_IN_A_GROUP, 0),
                    "disagrees": title in ("Leaks", "Duplicates")
                    and len({records[row].classes for row in line} - {()}) > 1,
                }
                for line in lines[:MOST_SHOWN]
            ],
        }
        for title, lines in sections.items()
        if lines
    ]
    return render(
        "audit.html", title=f"Audit of {source.name}", summary=summary, notes=findings.notes, sections=content
    )
