"""The picture that `neighbours` draws: a row for each query, with its nearest images."""

import os
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps
from PIL.PngImagePlugin import PngInfo

from ssltk import files
from ssltk.commands.cache import cache_folder
from ssltk.commands.outputs import checked_output
from ssltk.data.bands import Bands
from ssltk.data.records import Content, Record
from ssltk.data.sources import Source
from ssltk.errors import UserError

CELL, GAP, MOST = 128, 6, 50
NAME, SOFTWARE = "neighbours.png", "ssltk neighbours"


def choose_file(asked: Path | None, spec: Any, source: Source) -> Path:
    """A sheet among the images would become one of them, so the usual one then goes to the cache folder."""
    file = checked_output(asked, ".png", _is_sheet) if asked else Path(NAME)
    if _is_among_images(file, spec, source):
        if asked:
            raise UserError(f"the sheet {file} would lie among the images of {source.name}. Name a file outside them.")
        file = cache_folder() / NAME
    return checked_output(file, ".png", _is_sheet)


def draw(file: Path, queries: list[Record], found: list[list[Record]], source: Source, bands: Bands) -> None:
    rows = [line[:MOST] for line in found[:MOST]]
    contents = _read_again([record for line in rows for record in line], source)
    pitch = CELL + GAP
    sheet = Image.new("RGB", ((1 + max(map(len, rows))) * pitch + 4 * GAP, len(rows) * pitch + GAP), "white")
    for row, (query, line) in enumerate(zip(queries, rows, strict=False)):
        sheet.paste(_cell(query.content, bands), (GAP, GAP + row * pitch))
        for column, record in enumerate(line, start=1):
            sheet.paste(_cell(contents[record.key], bands), (4 * GAP + column * pitch, GAP + row * pitch))
    notes = PngInfo()
    notes.add_text("Software", SOFTWARE)
    with files.replacing(file, _is_sheet) as draft:
        sheet.save(draft, "PNG", pnginfo=notes)


def _read_again(records: list[Record], source: Source) -> dict[str, Content]:
    """What a shard or an array held was not kept."""
    contents: dict[str, Content] = {x.key: x.content for x in records if isinstance(x.content, Path)}
    if wanted := {record.key for record in records} - contents.keys():
        for record in source.records():
            if record.key in wanted:
                contents[record.key] = record.content
                wanted.remove(record.key)
            if not wanted:
                break
    return contents


def _cell(content: Content, bands: Bands) -> Image.Image:
    image = bands.load(content, CELL)
    if not isinstance(image, Image.Image):
        picture = bands.picture(torch.tensor(image).permute(2, 0, 1))
        image = Image.fromarray(picture.permute(1, 2, 0).numpy())
    if max(image.size) >= CELL * min(image.size):  # It would be less than one pixel across.
        return image.resize((CELL, CELL))
    return ImageOps.pad(image, (CELL, CELL), color="white")


def _is_among_images(file: Path, spec: Any, source: Source) -> bool:
    folder = Path(os.path.realpath(file.parent))
    places = spec.values() if isinstance(spec, dict) else spec if isinstance(spec, list) else [spec]
    roots = [Path(x) for x in places if isinstance(x, str | os.PathLike) and os.path.isdir(x)]
    roots += [record.content.parent for record in source.first if isinstance(record.content, Path)]
    return any(folder.is_relative_to(os.path.realpath(root)) for root in set(roots))


def _is_sheet(file: Path) -> bool:
    try:
        with Image.open(file, formats=["PNG"]) as image:
            return image.info.get("Software") == SOFTWARE
    except (OSError, Image.DecompressionBombError):
        return False
