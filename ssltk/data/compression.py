"""An image as a shard stores it: its own bytes or, for an array, DICOM or an image that is shrunk, a new file."""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from PIL import Image

from ssltk.data import decoder, tiffs
from ssltk.data.leniency import lenient_decoders
from ssltk.data.raster import Header, Raster
from ssltk.data.records import Content, Record
from ssltk.data.sources.filenames import suffix_of
from ssltk.errors import UserError

Encoded = tuple[str, bytes]
"""An extension, and a file's bytes."""


def encode(record: Record, max_side: int | None) -> Encoded:
    """Raises `Unreadable` for what could not be read back."""
    content = record.content
    header = decoder.header_of(content)
    if header and header.pages_are_bands:
        header = decoder.header_of(content, pages=True)
    if header and max_side and max(header.width, header.height) > max_side and header.pages == 1:
        return _shrunk(content, header, max_side)
    image = decoder.read(content, None if isinstance(content, np.ndarray) else 1)
    if isinstance(content, np.ndarray):
        assert header and isinstance(image, Raster)
        return _saved(decoder.decode(content), "PNG") if header.is_picture else ("tif", tiffs.encode(image))
    content = content.read_bytes() if isinstance(content, Path) else content
    if tiff := decoder.without_tags(content):
        return "tif", tiff
    suffix = suffix_of(record.key)
    return suffix if suffix in decoder.SUFFIXES else decoder.format_of(content), content


def encode_mask(record: Record, image: bytes) -> Encoded | None:
    """It shrinks as its image did, into `image`. One that does not fit its image stays so, to be reported when used."""
    mask = record.mask
    if mask is None:
        return None
    if isinstance(mask, np.ndarray):
        small = mask.dtype.kind in "biu" and mask.min() >= 0 and mask.max() < 256
        values = np.atleast_3d(mask.astype(np.uint8 if small else mask.dtype))
        is_picture = small and values.shape[2] in (1, 3)
        plane = values[..., 0] if values.shape[2] == 1 else values
        mask = _saved(Image.fromarray(plane), "PNG")[1] if is_picture else tiffs.encode(Raster(values))
    try:
        content = mask.read_bytes() if isinstance(mask, Path) else bytes(mask)
    except OSError as error:
        raise UserError(f"cannot read the mask of {record.name}: {error.strerror}.") from None
    own, before, after = map(decoder.size_of, (content, record.content, image))
    if not own:
        raise UserError(f"the mask of {record.name} is no image in a format that ssltk reads.")
    if decoder.format_of(content) in ("dcm", "jp2", "heic"):  # Pillow cannot shrink these, and no tag may be kept.
        try:
            raster = decoder.read(content)
        except decoder.Unreadable as error:
            raise UserError(f"cannot read the mask of {record.name}: {error}.") from None
        assert isinstance(raster, Raster)
        content = tiffs.encode(raster)
    suffix = decoder.format_of(content)
    if not before or not after or max(before) == max(after) or sorted(own) != sorted(before):
        return suffix, content
    size = (max(after), min(after)) if own[0] > own[1] else (min(after), max(after))
    with lenient_decoders, Image.open(io.BytesIO(content), formats=decoder.FORMATS) as file:
        shrunk = file.resize(size, Image.Resampling.NEAREST)
        return _saved(shrunk, "TIFF" if suffix == "tiff" else "PNG")


def _shrunk(content: Content, header: Header, max_side: int) -> Encoded:
    may_be_band = header.alpha and decoder.alpha_may_be_band(content)
    if header.is_picture and not may_be_band and not header.pages_are_bands:
        picture = decoder.decode(content, max_side)
        picture.thumbnail((max_side, max_side), Image.Resampling.BICUBIC)
        return _saved(picture, "JPEG", quality=95)
    raster = decoder.read(content, max_side, header.pages_are_bands)
    assert isinstance(raster, Raster)
    return "tif", tiffs.encode(_averaged(raster, max_side))


def _averaged(raster: Raster, max_side: int) -> Raster:
    """Each value is the mean of the measurements that it covers, in their own type and units."""
    shape, dtype = raster.values.shape[:2], raster.values.dtype
    size = [max(round(side * max_side / max(shape)), 1) for side in shape]
    missing = raster.missing()
    valid = np.ones(raster.values.shape, bool) if missing is None else ~missing
    total, share = (
        F.adaptive_avg_pool2d(torch.from_numpy(rearrange(x.astype(np.float64), "h w c -> c h w")), (size[0], size[1]))
        for x in (np.where(valid, raster.values, 0), valid)
    )
    means = rearrange(total / share, "c h w -> h w c").numpy()
    if dtype.kind != "f":
        means = np.nan_to_num(means, nan=raster.nodata or 0).round()
    return replace(raster, values=np.ascontiguousarray(means, dtype))


def _saved(picture: Image.Image, kind: str, **options: int) -> Encoded:
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return "jpg" if kind == "JPEG" else kind.lower(), buffer.getvalue()
