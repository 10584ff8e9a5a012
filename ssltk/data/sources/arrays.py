"""Images in one array, with their labels in another."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ssltk.data import decoder
from ssltk.data.records import Record
from ssltk.data.sources.indexed import Indexed
from ssltk.data.sources.parts import Part
from ssltk.data.sources.tables import columns
from ssltk.errors import UserError

NAMES = {
    "path": ("images", "image", "imgs", "img", "x", "data", "pixels", "inputs"),
    "label": ("labels", "label", "y", "targets", "target", "class", "lbls"),
    "domain": ("domains", "domain"),
    "group": ("groups", "group"),
    "value": ("values", "value"),
    "mask": ("masks", "mask"),
}
"""The words that tell what an array holds."""


@dataclass(frozen=True)
class Rows:
    """What is known of an array's images without reading them."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    cells: Mapping[str, np.ndarray]

    @classmethod
    def checked(cls, name: str, shape: tuple[int, ...], dtype: np.dtype, cells: Mapping[str, Any]) -> "Rows":
        if dtype.kind not in "biuf":
            raise UserError(f"{name} holds {dtype}, where images need integers or floats.")
        if len(shape) not in (3, 4) or (len(shape) == 3 and shape[2] <= 4 < shape[1]) or 0 in shape[1:]:
            raise UserError(
                f"{name} has the shape {list(shape)}. Images need [count, height, width], "
                "[count, height, width, bands] or [count, bands, height, width]."
            )
        if math.prod(shape[1:]) * dtype.itemsize > decoder.MAX_BYTES:
            raise UserError(f"each image of {name} is over the limit of {decoder.MAX_BYTES >> 30} GiB.")
        return cls(name, shape, dtype, {role: one_for_each(name, role, x, shape[0]) for role, x in cells.items()})

    def entry(self, index: int) -> Record:
        return columns.record_of(str(index), b"", cells_at(self.cells, index), self.name)

    def identity(self) -> Iterator[object]:
        yield self.shape, self.dtype.str
        cells = columns.for_training(self.cells)
        yield from (cells_at(cells, index) for index in range(self.shape[0]))


@dataclass(frozen=True, kw_only=True, eq=False)
class Array(Indexed):
    """An array in memory."""

    rows: Rows
    images: np.ndarray

    def entry(self, index: int) -> Record:
        return self.rows.entry(index)

    def loaded(self, index: int, entry: Record) -> Record:
        return replace(entry, content=bands_last(self.images[index]))

    def identity(self) -> Iterator[object]:
        yield from self.rows.identity()
        yield from (hashlib.sha1(image.tobytes()).digest() for image in self.images)


def from_memory(name: str, images: np.ndarray, cells: Mapping[str, Any]) -> Part:
    rows = Rows.checked(name, images.shape, images.dtype, cells)
    return Array(location=name, length=len(images), rows=rows, images=images).counted()


def bands_last(image: np.ndarray) -> np.ndarray:
    """The bands are the axis that a square image leaves over or, failing that, the shorter of the outer two."""
    image = image.astype(image.dtype.newbyteorder("="), copy=False)
    if image.ndim == 2:
        return image
    first, middle, last = image.shape
    is_square = middle in (first, last) and min(first, last) > 4
    bands_first = first != middle if is_square else first < last
    return np.moveaxis(image, 0, -1) if bands_first else image


def one_for_each(name: str, role: str, values: Any, count: int) -> np.ndarray:
    """Labels or domains as [count], or as [count, classes] of 0 and 1 where an image may have several."""
    if role == "mask":
        if len(values) != count:
            raise UserError(f"{name} has {count:,} images and {len(values):,} masks.")
        return values if isinstance(values, np.ndarray) else np.fromiter(values, dtype=object)
    if isinstance(values, list | tuple) and any(isinstance(value, list | tuple | None) for value in values):
        array = np.fromiter(values, dtype=object)
    else:
        array = np.asarray(values)
    if array.ndim == 0 or len(array) != count:
        raise UserError(f"{name} has {count:,} images and {array.size if array.ndim < 2 else len(array):,} {role}s.")
    if array.size == count:
        return array.reshape(count)
    if array.ndim > 2 or not np.isin(array, (0, 1)).all():
        raise UserError(
            f"the {role}s of {name} have the shape {list(array.shape)}. "
            "Give one for each image, or a 0 or 1 for each image and class."
        )
    if array.sum(1).max() > 1:
        return array
    return np.where(array.any(1), array.argmax(1).astype(object), np.array(None))


def cells_at(cells: Mapping[str, np.ndarray], index: int) -> dict[str, Any]:
    found = {}
    for role, values in cells.items():
        if role == "mask":
            mask = values[index]
            found[role] = bands_last(np.asarray(mask)) if isinstance(mask, np.ndarray) else mask
            continue
        value = np.flatnonzero(values[index]).tolist() if values.ndim == 2 else values.item(index)
        found[role] = value.decode(errors="replace") if isinstance(value, bytes) else value
    return found
