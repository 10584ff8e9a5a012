"""The picture that `neighbours` draws: a row for each query, with its nearest images."""

import os
from pathlib import Path
from typing import Any

from PIL import Image

from ssltk.commands.outputs import Output
from ssltk.data.bands import Bands
from ssltk.data.records import Record
from ssltk.data.sources import Source
from ssltk.data.thumbnails import thumbnail, thumbnails
from ssltk.errors import UserError
from ssltk.inference.cache import cache_folder

CELL, GAP, MOST = 128, 6, 50
NAME = "neighbours.png"


def choose_file(asked: Path | None, spec: Any, source: Source) -> Output:
    """A sheet among the images would become one of them, so the usual one then goes to the cache folder."""
    file = asked or Path(NAME)
    if is_among_images(file, spec, source):
        if asked:
            raise UserError(f"the sheet {file} would lie among the images of {source.name}. Name a file outside them.")
        file = cache_folder() / NAME
    return Output.checked(file, ".png", "neighbours")


def draw(output: Output, queries: list[Record], found: list[list[Record]], source: Source, bands: Bands) -> None:
    rows = [line[:MOST] for line in found[:MOST]]
    cells = iter(thumbnails([record for line in rows for record in line], source.records(), bands, CELL))
    pitch = CELL + GAP
    sheet = Image.new("RGB", ((1 + max(map(len, rows))) * pitch + 4 * GAP, len(rows) * pitch + GAP), "white")
    for row, (query, line) in enumerate(zip(queries, rows, strict=False)):
        sheet.paste(thumbnail(query.content, bands, CELL), (GAP, GAP + row * pitch))
        for column in range(1, len(line) + 1):
            sheet.paste(next(cells), (4 * GAP + column * pitch, GAP + row * pitch))
    with output.writing() as draft:
        sheet.save(draft, "PNG")


def is_among_images(file: Path, spec: Any, source: Source) -> bool:
    folder = Path(os.path.realpath(file.parent))
    places = spec.values() if isinstance(spec, dict) else spec if isinstance(spec, list) else [spec]
    roots = [Path(x) for x in places if isinstance(x, str | os.PathLike) and os.path.isdir(x)]
    roots += [record.content.parent for record in source.first if isinstance(record.content, Path)]
    return any(folder.is_relative_to(os.path.realpath(root)) for root in set(roots))
