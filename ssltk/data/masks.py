"""Read masks as people store them, as numbers, a palette's indices or colours, and write others in the same values."""

import io
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image, ImageOps

from ssltk.data import decoder
from ssltk.data.leniency import lenient_decoders
from ssltk.data.raster import Raster, Unreadable
from ssltk.data.records import Content, Record
from ssltk.errors import UserError

IGNORE = 255
"""The value that stands for no class among several, and the index of a pixel that has none."""
MISSING, PIXELS_AT_ONCE = -1, 1 << 22
Colour = tuple[int, ...]
"""Red, green, blue and opacity."""


@dataclass(frozen=True)
class Contents:
    """What a mask holds, by stored value."""

    areas: Counter[int]
    edges: Counter[int]
    """How many of a value's pixels have another to their right or below."""
    colours: dict[int, Colour]
    kind: str
    """ "numbers", "palette" or "colours"."""


@dataclass(frozen=True)
class Mask:
    values: np.ndarray
    """[height, width], as stored, with a colour's four bytes as one number."""
    contents: Contents


def read_mask(record: Record) -> Mask:
    """A mask that cannot be right is an error and is never skipped, since somebody drew it."""
    assert record.mask is not None
    name = f"the mask {record.mask}" if isinstance(record.mask, Path) else f"the mask of {record.name}"
    try:
        values, palette, lossy = _stored(record.mask)
        values, kind = (values, "palette") if palette else _one_number_a_pixel(values)
    except Unreadable as error:
        raise UserError(f"cannot read {name}: {error}.") from None
    areas, edges = _counted(values)
    scattered = sum(edges[value] > 0.7 * area for value, area in areas.items())
    spoilt = lossy and (len(areas) > 2 or 0 < max(areas) - min(areas) < 8)
    if spoilt or len(areas) > IGNORE or scattered >= max(6, len(areas) / 2):
        raise UserError(
            f"{name} has {len(areas):,} values, blurred as a JPEG's or a resized mask's are, and so names no classes. "
            "Save it as a PNG with one exact value or colour for each class."
        )
    colours = {value: _colour(value, kind, palette) for value in areas}
    return Mask(values, Contents(areas, edges, colours, kind))


def check_size(record: Record, mask: Mask, size: tuple[int, int]) -> None:
    """`size` is the upright image's width and height."""
    if mask.values.shape[::-1] != size:
        name = f"the mask {record.mask}" if isinstance(record.mask, Path) else "the mask"
        found, wanted = (" x ".join(map(str, sides)) for sides in (mask.values.shape[::-1], size))
        raise UserError(f"{name} is {found} px, and its image {record.name} is {wanted}. Give both the same size.")


@dataclass(frozen=True)
class Legend:
    """The classes of a set's masks, in the order of their values."""

    values: tuple[int, ...] | tuple[Colour, ...]
    palette: dict[int, Colour] | None = None
    by_colour: bool = False
    """Whether a file's colours tell its classes, and not the numbers that it stores."""

    @classmethod
    def of(cls, masks: Sequence[Contents]) -> Self:
        colours = {colour for mask in masks for colour in mask.colours.values()}
        pairs = {pair for mask in masks if mask.kind == "palette" for pair in mask.colours.items()}
        kinds, grey = {mask.kind for mask in masks}, all(map(_is_grey, colours))
        # An editor that shrinks each file's palette gives one colour different indices.
        if "colours" in kinds or len(dict(pairs)) < len(pairs) or (len(kinds) > 1 and grey):
            if grey:
                return cls(_without_ignored(colour[0] for colour in colours), by_colour=True)
            return cls(tuple(sorted(colours)), by_colour=True)
        return cls(_without_ignored(value for mask in masks for value in mask.areas), dict(pairs) or None)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(
            str(x) if isinstance(x, int) else f"#{bytes(x[:3] if x[3] == 255 else x).hex()}" for x in self.values
        )

    def classes_in(self, mask: Contents) -> dict[int, int]:
        """Each stored value's class, or `IGNORE`."""
        indices: dict[object, int] = {value: index for index, value in enumerate(self.values)}
        if not self.by_colour:
            return {value: indices.get(value, IGNORE) for value in mask.areas}
        grey = isinstance(self.values[0], int)
        return {value: indices.get(colour[0] if grey else colour, IGNORE) for value, colour in mask.colours.items()}

    def classes(self, mask: Mask) -> np.ndarray:
        """[height, width], uint8: each pixel's class, or `IGNORE`."""
        stored, classes = np.array(sorted(self.classes_in(mask.contents).items())).T
        return np.concatenate([classes.astype(np.uint8)[stored.searchsorted(rows)] for rows in _bands(mask.values)])

    def picture(self, classes: np.ndarray) -> Image.Image:
        """A mask in the given masks' values, to be saved as a PNG."""
        values = np.array(self.values)
        if values.ndim == 2:
            return Image.fromarray(values[:, : 3 if values[:, 3].min() == 255 else 4].astype(np.uint8)[classes])
        picture = Image.fromarray(values.astype(np.uint8 if values.max() < 256 else np.uint16)[classes])
        if self.palette:
            picture.putpalette([part for index in range(256) for part in self.palette.get(index, (0, 0, 0))[:3]])
        return picture


def _stored(content: Content) -> tuple[np.ndarray, list[int] | None, bool]:
    """The values, the palette that they index, and whether the file is a JPEG."""
    header, lossy = decoder.header_of(content), False
    if header and header.dtype == "uint8" and not isinstance(content, np.ndarray):
        header.check(header.width * header.height)
        file = content if isinstance(content, Path) else io.BytesIO(content)
        # What Pillow cannot read goes to the decoder, which knows more kinds of TIFF, and explains a damaged file.
        with suppress(OSError, SyntaxError, ValueError), lenient_decoders, Image.open(file, "r", decoder.FORMATS) as x:
            lossy = x.format in ("JPEG", "MPO")
            if x.mode in ("1", "L", "P", "LA") and not (x.mode == "L" and x.format == "TIFF"):
                ImageOps.exif_transpose(x, in_place=True)
                values = np.asarray(x.convert({"1": "L", "LA": "RGBA"}[x.mode]) if x.mode in ("1", "LA") else x)
                return values, x.getpalette() if x.mode == "P" else None, lossy
    image = decoder.read(content, alpha=True)
    if not isinstance(image, Raster):
        return np.asarray(image), None, lossy
    missing = image.missing()
    return image.values if missing is None else np.where(missing, np.int16(MISSING), image.values), None, lossy


def _one_number_a_pixel(values: np.ndarray) -> tuple[np.ndarray, str]:
    values = np.atleast_3d(values)
    bands = values.shape[2]
    if bands == 4 and values[..., 3].min() == 255:
        values, bands = values[..., :3], 3
    if bands == 1 or (bands == 3 and (values[..., 1:] == values[..., :1]).all()):
        numbers = values[..., 0]
        if numbers.dtype.kind in "if":  # A negative number is no class.
            if (numbers != numbers.round()).any():
                raise Unreadable("it holds fractions, and a class is a whole number")
            numbers = np.maximum(numbers, MISSING)
        if numbers.max() >= 1 << 16:
            raise Unreadable(f"it holds the value {numbers.max():.0f}, and a PNG holds none over 65,535")
        return numbers if numbers.dtype.kind == "u" else numbers.astype(np.int32), "numbers"
    if bands not in (3, 4) or values.dtype != np.uint8:
        raise Unreadable(f"it has {bands} bands of {values.dtype}, where a mask has one band or 8-bit colours")
    colours = np.full((*values.shape[:2], 4), 255, np.uint8)
    colours[..., :bands] = values
    colours[colours[..., 3] == 0] = 0  # What lies under full transparency was never seen.
    return colours.view("<u4")[..., 0], "colours"


def _counted(values: np.ndarray) -> tuple[Counter[int], Counter[int]]:
    areas, edges = Counter[int](), Counter[int]()
    for rows in _bands(values):
        at_an_edge = np.zeros(rows.shape, bool)
        at_an_edge[:, :-1] = rows[:, :-1] != rows[:, 1:]
        at_an_edge[:-1] |= rows[:-1] != rows[1:]
        for counts, pixels in ((areas, rows), (edges, rows[at_an_edge])):
            counts.update(dict(zip(*(x.tolist() for x in np.unique(pixels, return_counts=True)), strict=True)))
        if len(areas) > IGNORE:
            break
    return areas, edges


def _bands(values: np.ndarray) -> Iterator[np.ndarray]:
    """Some rows at a time, since numpy counts and looks up in eight bytes a pixel."""
    step = max(PIXELS_AT_ONCE // values.shape[1], 1)
    return (values[top : top + step] for top in range(0, len(values), step))


def _colour(value: int, kind: str, palette: list[int] | None) -> Colour:
    if kind == "colours":
        return tuple(value.to_bytes(4, "little"))
    return (*((palette or [])[3 * value : 3 * value + 3] or [value] * 3), 255)


def _is_grey(colour: Colour) -> bool:
    return colour[0] == colour[1] == colour[2] and colour[3] == 255


def _without_ignored(values: Iterable[int]) -> tuple[int, ...]:
    found = set(values) - {MISSING}
    return tuple(sorted(found - {IGNORE} if len(found) > 2 else found))
