"""Read HEIC and HEIF with pillow-heif, which turns them upright. Nothing is registered with Pillow."""

from typing import IO

import numpy as np

from ssltk.data import extras
from ssltk.data.raster import Header, Raster


def is_heic(start: bytes) -> bool:
    """AVIF has the same container, and may have the same general brands."""
    brands = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
    return start[4:8] == b"ftyp" and start[8:12] in brands and b"avi" not in start[: int.from_bytes(start[:4])]


class Heic:
    suffix = "heic"

    def __init__(self, stream: IO[bytes]) -> None:
        self.file = extras.library("heic").open_heif(stream, convert_hdr_to_8bit=True)
        width, height = self.file.size
        bands, dtype = (1, "uint16") if self.file.mode == "I;16" else (len(self.file.mode), "uint8")
        self.header = Header(width, height, bands, dtype, self.file.has_alpha)
        self.memory = 8 * width * height

    def read(self) -> Raster:
        return Raster(np.atleast_3d(np.array(self.file)), self.header.alpha)
