"""From a file's bytes to an upright image: an 8-bit RGB picture, or the values as they are stored."""

import io
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import IO

import imagecodecs
import numpy as np
from PIL import Image, ImageFile, UnidentifiedImageError

from ssltk.data import pictures, tiffs
from ssltk.data.leniency import lenient_decoders
from ssltk.data.raster import HUGE, MAX_PIXELS, Header, Raster
from ssltk.data.raster import Unreadable as Unreadable
from ssltk.data.records import Content

MAX_BYTES = 4 << 30
# No format whose reader starts another program, as EPS does.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM")
SUFFIXES = frozenset(
    (
        "jpg",
        "jpeg",
        "jpe",
        "jfif",
        "mpo",
        "png",
        "apng",
        "webp",
        "tif",
        "tiff",
        "bmp",
        "gif",
        "avif",
        "ppm",
        "pgm",
        "pbm",
    )
)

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
    with _explained(), _opened(content, pages) as file:
        if isinstance(file, np.ndarray):
            return _thinned(Raster(file), side)
        if isinstance(file, tiffs.Tiff):
            with _room_for(file.header, file.memory):
                return _thinned(file.read(), side)
        header = pictures.header_of(file)
        with _room_for(header, pictures.memory_for(file, header, side)):
            if header.dtype != "uint8" or (alpha and file.mode == "RGBA"):
                return _thinned(pictures.stored_values(file, header, side), side)
            return pictures.plain_jpeg(file, header) or pictures.upright_rgb(file, side)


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
            return file.header if isinstance(file, tiffs.Tiff) else pictures.header_of(file)
    except Unreadable:
        return None


def size_of(content: Content) -> tuple[int, int] | None:
    """Width and height from the header alone, or None for what is no readable image."""
    header = header_of(content)
    return (header.width, header.height) if header else None


def format_of(content: bytes) -> str:
    """The extension that a readable image should have."""
    with _opened(content) as file:
        return str(file.format).lower() if isinstance(file, Image.Image) else "tiff"


def bytes_in_memory(content: Content) -> int:
    return len(content) if isinstance(content, bytes) else getattr(content, "nbytes", 0)


def is_tiff(content: Content) -> bool:
    if isinstance(content, np.ndarray):
        return False
    with _stream(content) as stream:
        return stream.read(4) in tiffs.MAGIC


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Unreadable:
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
def _opened(content: Content, pages: bool = False) -> Iterator[np.ndarray | tiffs.Tiff | ImageFile.ImageFile]:
    if isinstance(content, np.ndarray):
        yield _checked(content)
        return
    with _stream(content) as stream:
        is_tiff = stream.read(4) in tiffs.MAGIC
        stream.seek(0)
        if is_tiff:
            with lenient_decoders, closing(tiffs.Tiff(stream, pages)) as tiff:
                if not tiff.needs_converting:
                    yield tiff
                    return
        with lenient_decoders, Image.open(stream, formats=FORMATS) as image:
            yield image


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
