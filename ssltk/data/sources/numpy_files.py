"""NumPy's files: a whole set in .npy or .npz, or one image in each .npy. Nothing is unpickled."""

import math
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from ssltk.data import decoder
from ssltk.data.records import Content, Record
from ssltk.data.sources import splits
from ssltk.data.sources.arrays import NAMES, Array, Rows, bands_last
from ssltk.data.sources.indexed import Indexed
from ssltk.data.sources.parts import Options, Part, Records
from ssltk.errors import UserError, unknown


@dataclass(frozen=True, kw_only=True, eq=False)
class ArrayFile(Indexed):
    """An array that lies uncompressed in a file. A memory map would keep every page that it has read."""

    rows: Rows
    offset: int

    def entry(self, index: int) -> Record:
        return self.rows.entry(index)

    def loaded(self, index: int, entry: Record) -> Record:
        with _reading(self.location), open(self.location, "rb") as file:
            file.seek(self.offset + index * math.prod(self.rows.shape[1:]) * self.rows.dtype.itemsize)
            return replace(entry, content=_next_image(file, self.rows))

    def identity(self) -> Iterator[object]:
        yield from self.rows.identity()
        yield self.domain


@dataclass(frozen=True, kw_only=True, eq=False)
class CompressedArray(Part):
    rows: Rows
    member: str

    def read(self, seed: int | None = None) -> Records:
        with _reading(self.location), zipfile.ZipFile(self.location) as archive, archive.open(self.member) as file:
            _header(file)
            yield from (replace(entry, content=_next_image(file, self.rows)) for entry in self.read_labels())

    def read_labels(self) -> Records:
        return (self.rows.entry(index) for index in range(self.rows.shape[0]))

    def identity(self) -> Iterator[object]:
        yield from self.rows.identity()
        yield self.size, self.domain


def open_npy(file: Path, options: Options) -> list[Part]:
    """Labels come from a file beside it with the matching name, as y_train.npy has for x_train.npy."""
    splits.refuse_named(str(file), options)
    beside = _companions(file.stem, [other.stem for other in file.parent.glob("*.npy")], options)
    with _reading(str(file)), file.open("rb") as stream:
        cells = {role: np.load(file.with_stem(name), "r" if role == "mask" else None) for role, name in beside.items()}
        shape, fortran, dtype = _header(stream)
        rows = Rows.checked(str(file), shape, dtype, cells)
        if fortran:
            part: Part = Array(location=str(file), length=shape[0], rows=rows, images=np.load(file, mmap_mode="r"))
        else:
            part = ArrayFile(location=str(file), length=shape[0], rows=rows, offset=stream.tell())
    return [part.noting(*(f"{role}s from {name}.npy" for role, name in beside.items())).counted()]


def open_npz(file: Path, options: Options) -> list[Part]:
    with _reading(str(file)), zipfile.ZipFile(file) as archive:
        shapes = {}
        for member in archive.namelist():
            if member.endswith(".npy"):
                with archive.open(member) as stream:
                    shapes[member.removesuffix(".npy")] = _header(stream)[0]
        stacks = _image_arrays(file, shapes, options)
        chosen = splits.choose(str(file), stacks, options)
        beside = {name: _companions(name, list(shapes), options) for name in stacks}
        if len(shapes) == 2 and len(stacks) == 1 and "label" not in options.columns:
            [other] = shapes.keys() - stacks
            is_label = other == "arr_1" or set(splits.words_of(other)) & set(NAMES["label"])
            beside[stacks[0]] |= {"label": other} if is_label else {}
        used = {*stacks, *(name for names in beside.values() for name in names.values())}
        parts = [_open_member(file, archive, name, beside[name]) for name in chosen.taken]
    if len(parts) > 1:
        parts = [replace(part, key_prefix=f"{name}/") for name, part in zip(chosen.taken, parts, strict=True)]
    ignored = [other for other in shapes if other not in used]
    notes = [f"ignored arrays (data.columns): {', '.join(ignored)}"] if ignored else []
    return [chosen.noted_on(part).noting(*notes) for part in parts]


def refuse_unless_one_image(file: Path) -> None:
    """A folder of arrays may as well hold a whole set in one of them, and its labels in another."""
    with _reading(str(file)), file.open("rb") as stream:
        shape = _header(stream)[0]
    is_named_as_a_set = set(splits.other_words_of(file.stem)) <= {*NAMES["path"], *NAMES["label"]}
    if len(shape) not in (2, 3) or (is_named_as_a_set and not re.search(r"\d", file.stem)):
        raise UserError(
            f"{file}, of shape {list(shape)}, does not look like one image. "
            "To read a whole set from one array, give the file of its images as the source."
        )


def load_image(record: Record) -> Content:
    """The pixels in a .npy file of one image. Where it has none, the empty content is skipped as unreadable."""
    if not str(record.content).lower().endswith(".npy"):
        return record.content
    try:
        pixels = np.load(str(record.content), mmap_mode="r", allow_pickle=False)
    except (OSError, ValueError, EOFError):
        return b""
    is_image = pixels.ndim in (2, 3) and pixels.dtype.kind in "biuf" and 0 < pixels.nbytes <= decoder.MAX_BYTES
    return bands_last(np.array(pixels)) if is_image else b""


def _image_arrays(file: Path, shapes: Mapping[str, tuple[int, ...]], options: Options) -> list[str]:
    if named := options.columns.get("path"):
        return [_named_array(named, list(shapes))]
    stacks = [name for name, shape in shapes.items() if len(shape) in (3, 4)]
    stacks = [name for name in stacks if not set(splits.words_of(name)) & set(NAMES["mask"])] or stacks
    stacks = [name for name in stacks if set(splits.words_of(name)) & set(NAMES["path"])] or stacks
    if len(stacks) == 1 or (stacks and all(map(splits.role_of, stacks))):
        return stacks
    found = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items()) or "no arrays"
    raise UserError(
        f"cannot tell which array of {file} holds images, as [count, height, width] with or without bands: it has "
        f'{found}. Name it, as in data.columns = {{path = "scans", label = "grades"}}.'
    )


def _companions(images: str, names: Sequence[str], options: Options) -> dict[str, str]:
    """The arrays that are named as the images are, but for the word that tells what they hold."""

    def rest(name: str, role: str) -> str:
        words = [word for word in splits.words_of(name) if word not in NAMES[role]]
        return "".join(sorted(words) + [letter for letter in name if letter.isdigit()])

    found = {}
    for role in ("label", "domain", "group", "value", "mask"):
        if role in options.columns:
            if options.columns[role] != "":
                found[role] = _named_array(options.columns[role], names)
            continue
        matching = [name for name in sorted(names) if set(splits.words_of(name)) & set(NAMES[role]) and name != images]
        matching = [name for name in matching if rest(name, role) == rest(images, "path")]
        if matching:
            found[role] = matching[0]
    return found


def _named_array(name: str | int, names: Sequence[str]) -> str:
    if isinstance(name, int) and 0 <= name < len(names):
        return names[name]
    if name not in names:
        raise UserError(f"data.columns: {unknown('array', str(name), names)}")
    return str(name)


def _open_member(file: Path, archive: zipfile.ZipFile, name: str, beside: Mapping[str, str]) -> Part:
    member = archive.getinfo(f"{name}.npy")
    with np.load(file, allow_pickle=False) as arrays, archive.open(member) as stream:
        shape, fortran, dtype = _header(stream)
        rows = Rows.checked(str(file), shape, dtype, {role: arrays[other] for role, other in beside.items()})
        facts: dict[str, Any] = {"location": str(file), "length": shape[0], "size": member.file_size, "rows": rows}
        if fortran:
            return Array(images=arrays[name], **facts).counted()
        if member.compress_type != zipfile.ZIP_STORED:
            return CompressedArray(member=member.filename, **facts).counted()
        with file.open("rb") as raw:
            raw.seek(member.header_offset + 26)  # Where a zip's local header gives the lengths of its last two fields.
            start = member.header_offset + 30 + int(np.frombuffer(raw.read(4), "<u2").sum())
        return ArrayFile(offset=start + stream.tell(), **facts).counted()


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    return read(stream)


def _next_image(stream: IO[bytes], rows: Rows) -> np.ndarray:
    image = np.empty(rows.shape[1:], rows.dtype)
    if stream.readinto(image.reshape(-1).view(np.uint8)) != image.nbytes:  # type: ignore[attr-defined]
        raise EOFError("it is cut short")
    return bands_last(image)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise UserError(f"{name} holds pickled objects, which could run code. Save numbers or text.") from None
        raise UserError(f"cannot read {name} as NumPy arrays: {error}.") from None
