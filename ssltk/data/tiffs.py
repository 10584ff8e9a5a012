"""Read and write TIFFs with tifffile: any number of bands, of any depth, in samples or in pages."""

import io
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG

from ssltk.data import ome
from ssltk.data.raster import Header, Raster, Unreadable

MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_ORIENTATION, _GDAL_NODATA = 274, 42113

# It logs each oddity of each file. What cannot be read raises an error, and is reported as skipped.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)


class Tiff:
    """An open TIFF. Overviews, masks and thumbnails are not counted as pages."""

    suffix = "tiff"

    def __init__(self, file: Path | IO[bytes], pages: bool) -> None:
        """With `pages`, the pages are read as bands. Otherwise only the first is read."""
        self.file = tifffile.TiffFile(file)
        try:
            if ome.is_part_of_a_set(self.file):
                raise Unreadable("an OME-TIFF of several positions or files, which needs all of them whole in a folder")
            self.page: Any = self.file.pages.first
            self.series = self._series() if self.file.pages.is_multipage or self.file.is_imagej else None
            self.pages = self.series.size // self.page.size if self.series else 1
            self.stacked = pages and self.pages > 1
            self.header = self._header()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.file.close()

    @property
    def needs_converting(self) -> bool:
        """Whether its values are not yet grey levels, RGB or measurements, as with a palette or CMYK."""
        page = self.page
        if page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG:
            return False
        if page.photometric == PHOTOMETRIC.PALETTE and page.bitspersample >= 8:
            # In a microscope's stack, a colour table only says how to show a channel.
            is_stack = self.pages > 1 and (self.file.is_imagej or self.file.is_ome or self.file.is_shaped)
            return not is_stack and page.bitspersample == 8
        plain = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
        return not plain or np.max(page.bitspersample) < 8

    @property
    def memory(self) -> int:
        """The values, and one decompressed strip or tile beside them."""
        page = self.page
        chunk = 0 if page.compression == COMPRESSION.NONE else math.prod(page.chunks) * page.dtype.itemsize
        return (self.series.nbytes if self.series and self.stacked else page.nbytes) + chunk

    def read(self) -> Raster:
        page = self.page
        if self.series and self.stacked:
            values = _bands_last(self.series.asarray(maxworkers=1), self._axes())
        else:
            values = _bands_last(page.asarray(maxworkers=1), page.axes)
        if page.photometric == PHOTOMETRIC.MINISWHITE:
            white = (1 << page.bitspersample) - 1 if values.dtype.kind == "u" else int(values.dtype.kind == "f")
            np.subtract(white, values[..., 0], out=values[..., 0])
        nodata = page.tags.valueof(_GDAL_NODATA)
        values = upright(values, page.tags.valueof(_ORIENTATION, 1))
        return Raster(values, self.header.alpha, float(nodata.replace(",", ".")) if nodata else None, self._shown())

    def _series(self) -> Any:
        """tifffile makes a series of each page that was appended. Those that are alike are one stack."""
        first, *others = self.file.series
        alike = [x for x in others if (x.shape, x.dtype) == (first.shape, first.dtype)]
        if not alike or first.size != self.page.size:
            return first
        pages = [series.pages[0] for series in (first, *alike)]
        return tifffile.TiffPageSeries(pages, (len(pages), *self.page.shape), first.dtype, "I" + self.page.axes)

    def _shown(self) -> int | None:
        if self.header.bands - self.header.alpha in (1, 3):
            return None
        if self.page.photometric == PHOTOMETRIC.RGB:
            return 3
        return 1 if self.page.planarconfig == PLANARCONFIG.SEPARATE else None

    def _header(self) -> Header:
        page, series = self.page, self.series
        if page.dtype is None or page.dtype.kind == "c":
            raise Unreadable("its values are not real numbers")
        pages = self.pages
        if self.needs_converting:
            return Header(page.imagewidth, page.imagelength, pages=pages)
        axes = self._axes()
        bands_in_pages = pages > 1 and "C" in axes
        if series and self.stacked:
            sizes = dict(zip(axes, series.shape, strict=True))
            bands = math.prod(size for axis, size in zip(axes, series.shape, strict=True) if axis in _band_axes(axes))
            unread = series.size // (sizes["X"] * sizes["Y"] * bands)
            return Header(sizes["X"], sizes["Y"], bands, page.dtype.name, False, unread, bands_in_pages)
        alpha = page.samplesperpixel in (2, 4) and any(x != EXTRASAMPLE.UNSPECIFIED for x in page.extrasamples[-1:])
        bands = page.samplesperpixel
        unnamed = pages > 1 and bands == 1 and set(axes) <= set("IQYX")
        return Header(page.imagewidth, page.imagelength, bands, page.dtype.name, alpha, pages, bands_in_pages, unnamed)

    def _axes(self) -> str:
        """As tifffile names them, with C for the bands of an array that was saved with no names for its axes."""
        if not self.series:
            return self.page.axes
        if self.series.axes != "QYX":
            return self.series.axes
        first, middle, last = self.series.shape
        bands_last = middle != last and (first == middle or last < first)
        return "YXC" if bands_last else "CYX"


def encode(raster: Raster, frames: int = 1, frame: Callable[[int], Raster] | None = None) -> bytes:
    """Without loss. Of a sequence, `raster` is the first frame, and `frame` gives each of them."""
    bands, buffer = raster.values.shape[2], io.BytesIO()
    colour = bands - raster.alpha == 3
    values = raster.values if bands > 1 else raster.values[..., 0]
    sequence: dict[str, Any] = {"data": values, "metadata": None}
    if frame and frames > 1:
        planes = (frame(index).values.reshape(values.shape) for index in range(frames))
        axes = "TYXS"[: 1 + values.ndim]
        sequence = {"data": planes, "shape": (frames, *values.shape), "dtype": values.dtype, "metadata": {"axes": axes}}
    tifffile.imwrite(
        buffer,
        **sequence,
        photometric="rgb" if colour else "minisblack",
        planarconfig="contig" if bands > 1 else None,
        extrasamples=[EXTRASAMPLE.UNASSALPHA] if raster.alpha else [0] * (bands - (3 if colour else 1)),
        extratags=[] if raster.nodata is None else [(_GDAL_NODATA, "s", 0, f"{raster.nodata:.17g}", True)],
        compression="zlib",
        maxworkers=1,
    )
    return buffer.getvalue()


def _band_axes(axes: str) -> set[str]:
    """Where channels are named, depth and time are no bands."""
    return set("CS") if "C" in axes else set(axes) - set("YX")


def _bands_last(values: np.ndarray, axes: str) -> np.ndarray:
    kept = {"Y", "X", *_band_axes(axes)}
    values = values[tuple(slice(None) if axis in kept else slice(1) for axis in axes)]
    values = np.moveaxis(values, (axes.index("Y"), axes.index("X")), (0, 1))
    return values.reshape(*values.shape[:2], -1)


def upright(values: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        values = values[:, ::-1]
    if orientation in (3, 4, 7, 8):
        values = values[::-1]
    return values
