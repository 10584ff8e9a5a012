"""From a file's bytes to an upright image: an 8-bit RGB picture, or the values as they are stored."""

import io
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO

import imagecodecs
import numpy as np
from PIL import Image, ImageFile, UnidentifiedImageError

from ssltk.data import dicom, extras, heic, jpeg2000, pictures, tiffs
from ssltk.data.leniency import lenient_decoders
from ssltk.data.raster import HUGE, MAX_PIXELS, Header, Raster
from ssltk.data.raster import Unreadable as Unreadable
from ssltk.data.records import Content
from ssltk.errors import UserError

MAX_BYTES = 4 << 30
# Pillow's share, with no format whose reader starts another program, as EPS does.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM")
NAMES = (*FORMATS, "JPEG 2000", "HEIC", "DICOM")
SUFFIXES = frozenset(
    (
        *("jpg", "jpeg", "jpe", "jfif", "mpo", "png", "apng", "webp", "tif", "tiff", "btf", "bmp", "gif", "avif"),
        *("ppm", "pgm", "pbm", "jp2", "j2k", "j2c", "jpx", "jpf", *extras.BY_SUFFIX),
    )
)
Reader = tiffs.Tiff | jpeg2000.Jpeg2000 | heic.Heic | dicom.Dicom
"""A file that its own library reads. Each has a `header`, a `suffix`, the `memory` that it takes, and `read`."""

_one_huge_image = threading.Lock()


def read(content: Content, side: int | None = None, pages: bool = False, alpha: bool = False) -> Image.Image | Raster:
    """The values as they are stored or, where Pillow has to decode an 8-bit picture, its RGB over white.

    Given `side`, a large image may come reduced, though not below that. With `pages`, a TIFF's pages are its bands.
    With `alpha`, an RGBA picture keeps its four bands.
    """
    if isinstance(content, bytes) and pictures.is_small_plain_png(content):
        try:
            with lenient_decoders:
                return Raster(np.atleast_3d(imagecodecs.png_decode(content)))
        except (RuntimeError, ValueError):
            pass  # Pillow forgives more, and explains better.
    try:
        return _read(content, side, pages, alpha)
    except Unreadable:
        if (trimmed := _without_trailer(content)) is None:
            raise
    return _read(trimmed, side, pages, alpha)


def _read(content: Content, side: int | None, pages: bool, alpha: bool) -> Image.Image | Raster:
    with _explained(), _opened(content, pages) as file:
        if isinstance(file, np.ndarray):
            return _thinned(Raster(file), side)
        if isinstance(file, Reader):
            with _room_for(file.header, file.memory):
                return _thinned(file.read(), side)
        header = pictures.header_of(file)
        with _room_for(header, pictures.memory_for(file, header, side)):
            if header.dtype != "uint8" or (alpha and file.mode == "RGBA"):
                return _thinned(pictures.stored_values(file, header, side), side)
            return pictures.plain_jpeg(file, header) or pictures.upright_rgb(file, side)


def _without_trailer(content: Content) -> bytes | None:
    with suppress(Unreadable), _explained(), _opened(content) as file:
        if isinstance(file, ImageFile.ImageFile):
            return pictures.without_trailer(file)
    return None


def decode(content: Content, side: int | None = None) -> Image.Image:
    """The first frame in 8-bit RGB, as a viewer would show it."""
    image = read(content, side)
    picture = image.as_shown().as_rgb() if isinstance(image, Raster) else image
    return Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture


def header_of(content: Content, pages: bool = False) -> Header | None:
    """None for what is no readable image. Nothing is decoded."""
    try:
        with _explained(), _opened(content, pages) as file:
            if isinstance(file, np.ndarray):
                return Header(file.shape[1], file.shape[0], file.shape[2], file.dtype.name)
            return file.header if isinstance(file, Reader) else pictures.header_of(file)
    except Unreadable:
        return None


def size_of(content: Content) -> tuple[int, int] | None:
    """Width and height from the header alone, or None for what is no readable image."""
    header = header_of(content)
    return (header.width, header.height) if header else None


def format_of(content: bytes) -> str:
    """The extension that a readable image should have."""
    with _opened(content) as file:
        assert not isinstance(file, np.ndarray)
        return file.suffix if isinstance(file, Reader) else str(file.format).lower()


def bytes_in_memory(content: Content) -> int:
    return len(content) if isinstance(content, bytes) else getattr(content, "nbytes", 0)


def patient_of(content: Content) -> str | None:
    """None but for DICOM. A file that is named as another kind of image is not opened."""
    suffix = content.suffix[1:].lower() if isinstance(content, Path) else ""
    if isinstance(content, np.ndarray) or (suffix in SUFFIXES and extras.BY_SUFFIX.get(suffix) != "dicom"):
        return None
    with suppress(OSError, Unreadable), _stream(content) as stream:
        if dicom.is_dicom(stream.read(dicom.START)):
            stream.seek(0)
            return dicom.patient_of(stream)
    return None


def without_tags(content: bytes) -> bytes | None:
    """A DICOM file's frames as a TIFF, and None for any other file."""
    if not dicom.is_dicom(content):
        return None
    file = dicom.Dicom(io.BytesIO(content))
    with _explained(), _room_for(file.header, file.memory):
        return tiffs.encode(file.frame(0), file.frames, file.frame)


def alpha_may_be_band(content: Content) -> bool:
    """In the formats of measurements, whose writers call any fourth band alpha."""
    if isinstance(content, np.ndarray):
        return False
    with _stream(content) as stream:
        return stream.read(8).startswith(tiffs.MAGIC + jpeg2000.MAGIC)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (Unreadable, UserError):
        raise
    except UnidentifiedImageError:
        raise Unreadable("not an image in a format that ssltk reads") from None
    except Image.DecompressionBombError:
        raise Unreadable(f"over the limit of {MAX_PIXELS:,} pixels") from None
    except MemoryError:
        raise Unreadable("there is not enough memory to decode it") from None
    except Exception as error:  # A damaged file makes decoders raise errors of every kind.
        raise Unreadable(str(error) or type(error).__name__) from None


@contextmanager
def _opened(content: Content, pages: bool = False) -> Iterator[np.ndarray | Reader | ImageFile.ImageFile]:
    if isinstance(content, np.ndarray):
        yield _checked(content)
        return
    with _stream(content) as stream, lenient_decoders, ExitStack() as opened:
        start = stream.read(dicom.START)
        stream.seek(0)
        if dicom.is_dicom(start):  # Its preamble may be a TIFF's header.
            yield dicom.Dicom(stream, pages)
        elif start.startswith(jpeg2000.MAGIC):
            yield jpeg2000.Jpeg2000(stream)
        elif heic.is_heic(start):
            yield heic.Heic(stream)
        else:
            tiff = opened.enter_context(closing(tiffs.Tiff(stream, pages))) if start.startswith(tiffs.MAGIC) else None
            if tiff and not tiff.needs_converting:
                yield tiff
            else:
                yield opened.enter_context(Image.open(stream, formats=FORMATS))


def _stream(content: bytes | Path) -> IO[bytes]:
    if not isinstance(content, Path):
        return io.BytesIO(content)
    if content.stat().st_size > MAX_BYTES:
        raise Unreadable(f"over the limit of {MAX_BYTES >> 30} GiB")
    return content.open("rb")


def _checked(values: np.ndarray) -> np.ndarray:
    if values.ndim not in (2, 3) or values.dtype.kind not in "buif" or not values.size:
        raise Unreadable(f"an array of {values.dtype} with the shape {values.shape} is no image")
    if values.dtype == bool:
        values = values * np.uint8(255)
    return np.atleast_3d(values.astype(values.dtype.newbyteorder("="), copy=False))


@contextmanager
def _room_for(header: Header, memory: int) -> Iterator[None]:
    header.check(memory)
    with _one_huge_image if memory > HUGE else nullcontext():
        yield


def _thinned(raster: Raster, side: int | None) -> Raster:
    """A huge raster keeps at least four values across each pixel that will be made of it."""
    if not side or 4 * raster.values.size <= HUGE:
        return raster
    return raster.thinned(max(HUGE // 8, min((4 * side) ** 2 * raster.values.shape[2], HUGE // 4)))
