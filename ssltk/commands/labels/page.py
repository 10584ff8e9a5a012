"""The page on which people fill in a table's labels. It is one file, and needs no server and no network."""

from collections.abc import Collection
from pathlib import Path

from ssltk import console
from ssltk.commands.labels.prediction import Prediction
from ssltk.commands.labels.table import LabelTable, checksum_of
from ssltk.commands.outputs import Output
from ssltk.commands.spreadsheets import as_text
from ssltk.data.bands import Bands
from ssltk.data.records import in_order
from ssltk.data.sources import Source
from ssltk.data.thumbnails import thumbnails
from ssltk.inference.features import FeatureTable
from ssltk.report.html import render

SIDE, MOST_PICTURES = 224, 1000
NONCE = "labelling"
"""It need not be secret, since no name reaches the page as markup."""


def page_beside(table: Path) -> Output:
    """`select` and `predict` may take turns with one table, so the page belongs to both."""
    return Output.checked(table.with_suffix(".html"), ".html", "select")


def write_page(
    output: Output,
    table: LabelTable,
    images: FeatureTable,
    source: Source,
    bands: Bands,
    prediction: Prediction | None,
    classes: Collection[str] = (),
) -> None:
    """It shows the table's rows that have no label yet."""
    from ssltk.report.plots import picture_url  # With matplotlib, which is slow to import.

    pending = list(table.pending(images).items())[:MOST_PICTURES]
    shown = [
        {
            "row": row,
            "id": checksum_of(images, place),
            "key": images.records[place].path or images.records[place].key,
            "guess": str(prediction.labels[place]) if prediction else "",
        }
        for row, place in pending
    ]
    content = {
        "name": table.path.name,
        "header": table.table.header,
        "rows": [list(map(as_text, cells)) for _, cells in table.table.rows],
        "column": table.label_column,
        "kind": table.kind,
        "separator": table.separator,
        "classes": (prediction and prediction.classes) or in_order(classes),
        "images": shown,
    }
    pictures = thumbnails([images.records[place] for _, place in pending], source.records(), bands, SIDE)
    page = render(
        "labelling.html", title=table.path.name, nonce=NONCE, table=content, pictures=map(picture_url, pictures)
    )
    output.write_text(page)
    console.say("wrote", f"{output.path}: a page on which to label {len(pending):,} images")
