"""Decode the files that Pillow opens, and hand to imagecodecs what it reads faster or at more depth."""

import math
import re
import struct

import imagecodecs
import numpy as np
from PIL import Image, ImageFile

from ssltk.data import tiffs
from ssltk.data.raster import HUGE, Header, Raster, over_white

_PNG_BANDS = {0: 1, 2: 3, 4: 2, 6: 4}
_SMALL_PNG = 8192
_ORIENTATION, _START_OF_SCAN = 0x0112, 0xDA
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def header_of(image: ImageFile.ImageFile) -> Header:
    if image.format == "PNG" and image.fp:
        image.fp.seek(24)
        depth, colour_type = image.fp.read(2)
        if depth == 16:
            bands = _PNG_BANDS[colour_type] + ("transparency" in image.info)
            return Header(*image.size, bands, "uint16", alpha=bands in (2, 4))
    if image.mode == "F" or image.mode.startswith("I"):
        return Header(*image.size, 1, "float32" if image.mode == "F" else "uint16")
    return Header(*image.size, 4, alpha=True) if image.mode == "RGBA" else Header(*image.size)


def memory_for(image: ImageFile.ImageFile, header: Header, side: int | None) -> int:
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


def stored_values(image: ImageFile.ImageFile, header: Header, side: int | None) -> Raster:
    if image.format == "PNG" and header.dtype == "uint16" and image.fp:  # Pillow keeps only colour's high bytes.
        image.fp.seek(0)
        values = imagecodecs.png_decode(image.fp.read())
    else:
        factor = _shrinking(image, side)
        size = (math.ceil(image.width / factor), math.ceil(image.height / factor))
        values = np.asarray(image.resize(size, Image.Resampling.NEAREST)).astype(header.dtype, copy=False)
    orientation = _orientation(image) if "exif" in image.info else 1
    return Raster(tiffs.upright(np.atleast_3d(values), orientation), header.alpha)


def is_small_plain_png(content: bytes) -> bool:
    """8-bit grey or RGB with no metadata, where Pillow would spend more time in Python than in decoding."""
    if len(content) > _SMALL_PNG or not content.startswith(b"\x89PNG"):
        return False
    small = max(content[16:20], content[20:24]) < (1024).to_bytes(4)  # The width and the height.
    return small and content[24:26] in (b"\x08\0", b"\x08\2") and content[37:41] == b"IDAT" and b"eXIf" not in content


def plain_jpeg(file: ImageFile.ImageFile, header: Header) -> Raster | None:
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


def without_trailer(file: ImageFile.ImageFile) -> bytes | None:
    """A JPEG of one scan, up to that scan's end. Some phones write no end mark there, and then data of their own.

    None is added, since libjpeg would then make up the rest of a file that is cut short.
    """
    if file.format not in ("JPEG", "MPO") or file.info.get("progressive") or not file.fp:
        return None
    file.fp.seek(0)
    content = file.fp.read()
    at = 2
    while content[at + 1] != _START_OF_SCAN:
        at += 2 + int.from_bytes(content[at + 2 : at + 4])
    end = re.compile(rb"\xff[^\0\xd0-\xd7]").search(content, at + 2)
    return content[: end.start()] + bytes(8) if end else None  # The decoder looks a few bytes ahead.


def upright_rgb(file: ImageFile.ImageFile, side: int | None) -> Image.Image:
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
