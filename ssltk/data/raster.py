"""What a file's header says, the limits that it is held to, and an image's values as they are stored."""

import math
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

MAX_PIXELS = 600_000_000
MAX_MEMORY = 2_400_000_000
"""What decoding one image may take, in bytes."""
HUGE = 256 << 20
"""An image that takes more bytes than this is decoded alone, and shrunk before anything copies it."""
FILL = 1e30
"""No measurement is this large: such a float stands for nodata, whether or not the file says so."""


class Unreadable(Exception):
    """This one image cannot be used. The message says why."""


@dataclass(frozen=True, slots=True)
class Header:
    width: int
    height: int
    bands: int = 3
    """With an alpha band, but only where that may hold measurements: in a TIFF or JPEG 2000, or at more than 8 bits."""
    dtype: str = "uint8"
    alpha: bool = False
    """Whether the file calls its last band transparency."""
    pages: int = 1
    pages_are_bands: bool = False
    """Whether the file says that its pages are the bands of one image."""
    pages_may_be_bands: bool = False
    """Whether they are grey and of one size, and the file does not say what they are."""

    @property
    def is_picture(self) -> bool:
        """Whether it is an ordinary grey or colour image of 8 bits."""
        return self.dtype == "uint8" and self.bands - self.alpha in (1, 3)

    def check(self, memory: int) -> None:
        size = f"{self.width} x {self.height}"
        if not self.width * self.height * self.bands:
            raise Unreadable(f"{size} with {self.bands} bands is empty")
        if self.width * self.height > MAX_PIXELS:
            raise Unreadable(f"{size} is over the limit of {MAX_PIXELS:,} pixels")
        if memory > MAX_MEMORY:
            raise Unreadable(
                f"{size} takes {memory / 1e9:.1f} GB to decode, which is over the limit of {MAX_MEMORY / 1e9} GB"
            )


@dataclass(frozen=True, slots=True)
class Raster:
    values: np.ndarray
    """[height, width, bands], of any real type."""
    alpha: bool = False
    nodata: float | None = None
    shown: int | None = None
    """Of a TIFF with more bands than a picture has, how many a viewer shows."""

    def missing(self) -> np.ndarray | None:
        """Which values are no measurement, or None if all are."""
        values = self.values
        if values.dtype.kind == "f":
            missing = ~(np.abs(values) < min(FILL, float(np.finfo(values.dtype).max)))
            if self.nodata is not None and abs(self.nodata) < FILL:
                missing |= values == self.nodata
        elif self.nodata is not None:
            missing = values == self.nodata
        else:
            return None
        return missing if missing.any() else None

    def opacity(self) -> np.ndarray:
        """The last band from 0 to 1, as [height, width, 1]."""
        opaque = 1 if self.values.dtype.kind == "f" else np.iinfo(self.values.dtype).max
        return np.nan_to_num(self.values[..., -1:].astype(np.float32) / opaque).clip(0, 1)

    def thinned(self, most: int) -> "Raster":
        """Every nth row and column, which leaves about `most` values."""
        stride = math.ceil(math.sqrt(self.values.size / most))
        return replace(self, values=self.values[::stride, ::stride].copy()) if stride > 1 else self

    def as_shown(self) -> "Raster":
        return Raster(self.values[..., : self.shown]) if self.shown else self

    def as_rgb(self) -> np.ndarray | Image.Image:
        """As a viewer shows it: 8-bit RGB over white, with deep values scaled for this image alone."""
        values = self.values[..., :-1] if self.alpha else self.values
        if values.dtype == np.uint8 and self.values.shape[2] == 3:
            return values
        if values.shape[2] not in (1, 3):
            raise Unreadable(f"it has {self.values.shape[2]} bands, where the set has grey or colour pictures")
        values = _to_eight_bits(values, self.alpha)
        image = Image.fromarray(values if values.shape[2] == 3 else values[..., 0])
        if self.alpha:
            opacity = (self.opacity()[..., 0] * 65535).round().astype(np.uint16)
            image.putalpha(Image.fromarray((opacity >> 8).astype(np.uint8)))
        return over_white(image)


def over_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(values: np.ndarray, alpha: bool) -> np.ndarray:
    """Scale by the smallest usual depth that holds the values, since a 12-bit sensor's file is called 16-bit too."""
    if values.dtype == np.uint8:
        return values
    if values.dtype == np.uint16 and (values.shape[2] == 3 or alpha) and values.max() >= 1 << 14:
        return (values >> 8).astype(np.uint8)
    fractional = values.dtype.kind == "f"
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    whole = not fractional or bool((values == values.round()).all())
    if low >= 0 and high <= 1 and fractional:
        low, high = 0, 1
    elif low >= 0 and high < 1 << 16 and whole:
        low, high = 0, next((1 << bits) - 1 for bits in (8, 10, 12, 14, 16) if high < 1 << bits)
    return ((values - low) * (255 / (high - low or 1))).round().astype(np.uint8)
