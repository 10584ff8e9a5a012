"""From a file's bytes to upright 8-bit RGB, as an image viewer would show it."""

import io
import struct
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

MAX_PIXELS = 600_000_000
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


class Unreadable(Exception):
    """This one image cannot be used. The message says why."""


def decode(content: bytes | Path, side: int | None = None) -> Image.Image:
    """Decode the first frame. A large JPEG may be read at a reduced scale that keeps both sides at `side` or more."""
    try:
        with _open(content) as file:
            if side:
                file.draft("RGB", (side, side))
            deep_colour = any(";16" in _raw_mode(tile) for tile in file.tile) and file.mode in ("RGB", "RGBA")
            file.load()
            image = _join_low_bytes(file, content) if deep_colour else file
            _turn_upright(image)
            return _to_rgb(image)
    except UnidentifiedImageError:
        raise Unreadable("not an image in a format that ssltk reads") from None
    except Image.DecompressionBombError:
        raise Unreadable(f"over the limit of {MAX_PIXELS:,} pixels") from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, TypeError, IndexError, struct.error) as error:
        raise Unreadable(str(error) or type(error).__name__) from None


def size_of(content: bytes | Path) -> tuple[int, int] | None:
    """Width and height from the header alone, or None for what is no readable image."""
    try:
        with _open(content) as image:
            return image.size
    except Exception:
        return None


def format_of(content: bytes) -> str:
    """The extension that a readable image should have."""
    with _open(content) as image:
        return str(image.format).lower()


def _open(content: bytes | Path) -> ImageFile.ImageFile:
    if isinstance(content, Path) and content.stat().st_size > MAX_BYTES:
        raise Unreadable(f"over the limit of {MAX_BYTES >> 30} GiB")
    image = Image.open(content if isinstance(content, Path) else io.BytesIO(content), formats=FORMATS)
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise Unreadable(f"{image.width} x {image.height} is over the limit of {MAX_PIXELS:,} pixels")
    return image


def _turn_upright(image: Image.Image) -> None:
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except (SyntaxError, ValueError, TypeError, struct.error):
        return  # Damaged metadata does not spoil the pixels.


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image)
        hidden = values == image.info.get("transparency", np.nan)
        return Image.fromarray(np.where(hidden, np.uint8(255), _to_eight_bits(values))).convert("RGB")
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(values: np.ndarray) -> np.ndarray:
    """Scale by the smallest usual depth that holds the values, since a 12-bit sensor's file is called 16-bit too."""
    fractional = values.dtype.kind == "f"
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    whole = not fractional or bool((values == values.round()).all())
    if low >= 0 and high <= 1 and fractional:
        low, high = 0, 1
    elif low >= 0 and high < 1 << 16 and whole:
        low, high = 0, next((1 << bits) - 1 for bits in (8, 10, 12, 14, 16) if high < 1 << bits)
    return ((values - low) * (255 / (high - low or 1))).round().astype(np.uint8)


def _join_low_bytes(image: Image.Image, content: bytes | Path) -> Image.Image:
    """Pillow keeps only the high byte of 16-bit colour. Where that is nearly black, read the low byte too."""
    high = np.array(image)
    if high[..., :3].max() >= 1 << 6:
        return image
    with _open(content) as again:
        tiles = again.tile
        if not all(_raw_mode(tile).endswith((";16B", ";16L", ";16N")) for tile in tiles):
            return image
        for index, tile in enumerate(tiles):
            swapped = _raw_mode(tile)[:-1] + ("L" if _raw_mode(tile).endswith("B") else "B")
            tiles[index] = tile._replace(
                args=swapped if isinstance(tile.args, str) else (swapped, *(tile.args or ())[1:])
            )
        high[..., :3] = _to_eight_bits(high[..., :3].astype(np.uint16) << 8 | np.asarray(again)[..., :3])
    joined = Image.fromarray(high)
    joined.info = image.info
    return joined


def _raw_mode(tile: tuple) -> str:
    arguments = tile[3]
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)
