"""OME-TIFF, in which one file may hold several positions, and one image may lie in several files."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import tifffile

from ssltk.data.raster import Header, Unreadable

# What Bio-Formats calls the photographs that a slide scanner adds. The label may name the patient.
_BESIDE_THE_SCAN = re.compile(r"((slide )?label|macro|thumbnail|overview)( image)?", re.IGNORECASE)


class Position(NamedTuple):
    """One image, at its first depth and time."""

    channels: list[tuple[Path, int] | None]
    """The file and the page of each, or None where that is missing."""
    files: set[Path]
    """All that hold any of its planes."""

    def read(self) -> np.ndarray:
        """[height, width, bands]."""
        planes = []
        for place in self.channels:
            if place is None:
                raise Unreadable("one of its channels is in an OME-TIFF that is missing")
            with tifffile.TiffFile(place[0], is_ome=False) as file:
                page = file.pages[place[1]].aspage()
                Header(page.imagewidth, page.imagelength).check(2 * len(self.channels) * page.nbytes)
                values = page.asarray(maxworkers=1)
                planes.append(np.moveaxis(values, 0, -1) if page.axes.startswith("S") else values)
        return np.dstack(planes)


def is_part_of_a_set(file: tifffile.TiffFile) -> bool:
    """Whether the file is anything but one whole image."""
    if (root := _metadata(file)) is None:
        return False
    images = [x for x in root.iterfind("{*}Image") if not _BESIDE_THE_SCAN.fullmatch(x.get("Name", ""))]
    files = {uuid.text for uuid in root.iterfind(".//{*}TiffData/{*}UUID")}
    return len(images) > 1 or len(files) > 1 or root.find("{*}BinaryOnly") is not None


def is_ome(path: Path) -> bool:
    with tifffile.TiffFile(path) as file:
        return bool(file.is_ome)


def positions(path: Path) -> list[Position]:
    """Of the whole set that a file belongs to. There are none if it is one whole image."""
    with tifffile.TiffFile(path) as file:
        if not is_part_of_a_set(file):
            return []
        pointer = ElementTree.fromstring(file.ome_metadata or "").find("{*}BinaryOnly")
    xml = None
    if pointer is not None:
        master = path.with_name(pointer.get("MetadataFile", ""))
        if master.suffix == ".ome":
            xml = master.read_text(encoding="utf-8")
        else:
            path = master
    with tifffile.TiffFile(path, omexml=xml, is_mmstack=False, is_shaped=False) as file:
        return list(_positions(file))


def _positions(file: tifffile.TiffFile) -> Iterator[Position]:
    for series in file.series:
        if series.kind == "ome" and not _BESIDE_THE_SCAN.fullmatch(series.name):
            pages: Any = list(series.pages)
            places = [None if x is None else (Path(x.parent.filehandle.path), x.index) for x in pages]
            outer = series.shape[: len(series.shape) - len(series.keyframe.shape)]
            at = series.axes.find("C", 0, len(outer))
            count, stride = (outer[at], math.prod(outer[at + 1 :])) if at >= 0 else (1, 1)
            yield Position(places[::stride][:count], {place[0] for place in places if place})


def _metadata(file: tifffile.TiffFile) -> ElementTree.Element | None:
    try:
        return ElementTree.fromstring(file.ome_metadata) if file.ome_metadata else None
    except ElementTree.ParseError:  # tifffile then reads the pages as they come.
        return None
