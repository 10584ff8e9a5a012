"""From a file's bytes to an upright image: an 8-bit RGB picture, or the values as they are stored."""

import io
import logging
import math
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import IO

import imagecodecs
import numpy as np
from PIL import Image, ImageFile, UnidentifiedImageError

from ssltk.data import tiffs
from ssltk.data.raster import HUGE, MAX_PIXELS, Header, Raster, over_white
from ssltk.data.raster import Unreadable as Unreadable

Content = bytes | Path | np.ndarray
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

# Pillow's own limit lies below what cameras produce, and can be set only for the whole process.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
warnings.filterwarnings("ignore", module=r"PIL\.TiffImagePlugin")
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
logging.getLogger("imagecodecs").setLevel(logging.ERROR)

_PNG_BANDS = {0: 1, 2: 3, 4: 2, 6: 4}
_SMALL_PNG = 8192
_ORIENTATION = 0x0112
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_one_huge_image = threading.Lock()


def read(content: Content, side: int | None = None, pages: bool = False, alpha: bool = False) -> Image.Image | Raster:
    """The values as they are stored or, where Pillow has to decode an 8-bit picture, its RGB over white.

    Given `side`, a large image may come reduced, though not below that. With `pages`, a TIFF's pages are its bands.
    With `alpha`, an RGBA picture keeps its four bands.
    """
    if _is_small_plain_png(content):
        try:
            return Raster(np.atleast_3d(imagecodecs.png_decode(content)))
        except (RuntimeError, ValueError):
            pass  # Pillow forgives more, and explains better.
    with _explained(), _opened(content, pages) as file:
        if isinstance(file, np.ndarray):
            return _thinned(Raster(file), side)
        if isinstance(file, tiffs.Tiff):
            with _room_for(file.header, file.memory):
                return _thinned(file.read(), side)
        header = _header(file)
        with _room_for(header, _memory(file, header, side)):
            if header.dtype != "uint8" or (alpha and file.mode == "RGBA"):
                return _thinned(_stored_values(file, header, content, side), side)
            return _plain_jpeg(file, header) or _picture(file, side)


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
            return file.header if isinstance(file, tiffs.Tiff) else _header(file)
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
            with closing(tiffs.Tiff(stream, pages)) as tiff:
                if not tiff.needs_converting:
                    yield tiff
                    return
        with Image.open(stream, formats=FORMATS) as image:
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


def _header(image: ImageFile.ImageFile) -> Header:
    if image.format == "PNG" and image.fp:
        image.fp.seek(24)
        depth, colour_type = image.fp.read(2)
        if depth == 16:
            bands = _PNG_BANDS[colour_type] + ("transparency" in image.info)
            return Header(*image.size, bands, "uint16", alpha=bands in (2, 4))
    if image.mode == "F" or image.mode.startswith("I"):
        return Header(*image.size, 1, "float32" if image.mode == "F" else "uint16")
    return Header(*image.size, 4, alpha=True) if image.mode == "RGBA" else Header(*image.size)


def _memory(image: ImageFile.ImageFile, header: Header, side: int | None) -> int:
    """The bytes that decoding takes. It also sets the scale at which a JPEG is decoded."""
    pixels = header.width * header.height
    if side:
        image.draft("RGB", (side, side))
    if header.dtype != "uint8":
        return pixels * (2 * header.bands if image.format == "PNG" else 12)
    if image.format in ("WEBP", "AVIF"):
        return 16 * pixels  # Their decoders hold several copies.
    coefficients = 2 * len(image.getbands()) * pixels if image.info.get("progressive") else 0
    return coefficients + image.width * image.height * (1 if image.mode in ("1", "L", "P") else 4)


def _stored_values(image: ImageFile.ImageFile, header: Header, content: Content, side: int | None) -> Raster:
    if image.format == "PNG" and header.dtype == "uint16":  # Pillow would keep only the high bytes of colour.
        values = imagecodecs.png_decode(content.read_bytes() if isinstance(content, Path) else content)
    else:
        factor = _shrinking(image, side)
        size = (math.ceil(image.width / factor), math.ceil(image.height / factor))
        values = np.asarray(image.resize(size, Image.Resampling.NEAREST)).astype(header.dtype, copy=False)
    orientation = _orientation(image) if "exif" in image.info else 1
    return Raster(tiffs.upright(np.atleast_3d(values), orientation), header.alpha)


def _is_small_plain_png(content: Content) -> bool:
    """8-bit grey or RGB with no metadata, where Pillow would spend more time in Python than in decoding."""
    if not isinstance(content, bytes) or len(content) > _SMALL_PNG or not content.startswith(b"\x89PNG"):
        return False
    small = max(content[16:20], content[20:24]) < (1024).to_bytes(4)  # The width and the height.
    return small and content[24:26] in (b"\x08\0", b"\x08\2") and content[37:41] == b"IDAT" and b"eXIf" not in content


def _plain_jpeg(file: ImageFile.ImageFile, header: Header) -> Raster | None:
    """Pillow's pixels without its two copies of them, for a whole RGB JPEG that is wanted at its full size."""
    if file.format != "JPEG" or file.mode != "RGB" or file.size != (header.width, header.height) or not file.fp:
        return None
    if not 96**2 <= file.width * file.height <= 2048**2 or _orientation(file) != 1:
        return None
    file.fp.seek(0)
    content = file.fp.read()
    if not content.endswith(b"\xff\xd9"):  # libjpeg would make up the rest of a file that is cut short.
        return None
    return Raster(imagecodecs.jpeg8_decode(content, outcolorspace="RGB"))


def _picture(file: ImageFile.ImageFile, side: int | None) -> Image.Image:
    file.load()
    turn = _TURNS.get(_orientation(file))
    factor = _shrinking(file, side)
    image = _reduced(file, factor) if factor > 1 else over_white(file)
    return image if turn is None else image.transpose(turn)


def _shrinking(image: Image.Image, side: int | None) -> int:
    """By how much a huge image is shrunk, to a quarter of the memory that counts as huge."""
    ratio = 4 * image.width * image.height / HUGE
    return math.ceil(2 * math.sqrt(ratio)) if side and ratio > 1 else 1


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(_ORIENTATION, 1))
    except (SyntaxError, ValueError, TypeError, struct.error):
        return 1  # Damaged metadata does not spoil the pixels.


def _reduced(image: Image.Image, factor: int) -> Image.Image:
    """A strip at a time, since converting it whole would take its memory several times over."""
    small = Image.new("RGB", (math.ceil(image.width / factor), math.ceil(image.height / factor)))
    rows = 32 * factor
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        small.paste(over_white(strip).reduce(factor), (0, top // factor))
    return small


def _thinned(raster: Raster, side: int | None) -> Raster:
    """A huge raster keeps at least four values across each pixel that will be made of it."""
    if not side or 4 * raster.values.size <= HUGE:
        return raster
    return raster.thinned(max(HUGE // 8, min((4 * side) ** 2 * raster.values.shape[2], HUGE // 4)))
