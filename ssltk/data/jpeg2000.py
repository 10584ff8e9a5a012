"""Read JPEG 2000 with imagecodecs. Pillow would scale 12 bits to 16, cut colour to 8, and refuse a fifth band."""

import os
import struct
from typing import IO

import imagecodecs
import numpy as np

from ssltk.data.raster import Header, Raster

MAGIC = (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51")
"""A JP2 file's, and a bare codestream's."""


class Jpeg2000:
    suffix = "jp2"

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream, boxes = stream, b""
        while (start := stream.read(4)) != MAGIC[1]:
            length, kind = struct.unpack(">I4s", start + stream.read(4))
            rest = int.from_bytes(stream.read(8)) - 16 if length == 1 else length - 8
            if kind == b"jp2h":
                boxes = stream.read(rest)
            elif kind != b"jp2c":
                stream.seek(max(rest, 0), os.SEEK_CUR)
        right, bottom, left, top, bands, depth = struct.unpack(">4x4I16xHB", stream.read(39))
        if b"pclr" in boxes:
            bands, depth = struct.unpack_from(">2xBB", boxes.partition(b"pclr")[2])
        signed, bits = depth >> 7, (depth & 127) + 1
        dtype = np.dtype(f"{'ui'[signed]}{1 if bits <= 8 else 2 if bits <= 16 else 4}")
        self.header = Header(right - left, bottom - top, bands, dtype.name, bands in (2, 4) and b"cdef" in boxes)
        self.memory = self.header.width * self.header.height * bands * (4 + dtype.itemsize)

    def read(self) -> Raster:
        self.stream.seek(0)
        return Raster(np.atleast_3d(imagecodecs.jpeg2k_decode(self.stream.read(), planar=False)), self.header.alpha)
