"""Small pictures of images, for people to look at."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from PIL import Image, ImageOps

from ssltk.data.bands import Bands
from ssltk.data.records import Content, Record


def thumbnails(wanted: Sequence[Record], records: Iterable[Record], bands: Bands, side: int) -> list[Image.Image]:
    """Of records that have lost their content. What a shard or an array held is looked for among `records` again."""
    found = {x.key: thumbnail(x.content, bands, side) for x in wanted if isinstance(x.content, Path)}
    missing = {record.key for record in wanted} - found.keys()
    for record in records if missing else ():
        if record.key in missing:
            found[record.key] = thumbnail(record.content, bands, side)
            missing.remove(record.key)
        if not missing:
            break
    return [found[record.key] for record in wanted]


def thumbnail(content: Content, bands: Bands, side: int) -> Image.Image:
    """The whole image, on a white square."""
    image = bands.load(content, side)
    if not isinstance(image, Image.Image):
        picture = bands.picture(torch.tensor(image).permute(2, 0, 1))
        image = Image.fromarray(picture.permute(1, 2, 0).numpy())
    if max(image.size) >= side * min(image.size):  # It would be less than one pixel across.
        return image.resize((side, side))
    return ImageOps.pad(image, (side, side), color="white")
