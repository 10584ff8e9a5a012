"""Stretch decoded images to one square canvas, so that a batch is one tensor."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from einops import rearrange

from ssltk.contracts.batch import Batch
from ssltk.contracts.context import Inventory
from ssltk.data.decoding import decode
from ssltk.data.records import Record
from ssltk.resizing import resized

Stretched = tuple[bytes, float]


def stretch(record: Record, canvas: int) -> Stretched:
    """The canvas's RGB bytes, and the image's true aspect."""
    image = decode(record.content, canvas)
    aspect = image.width / image.height
    if image.size == (canvas, canvas):
        return image.tobytes(), aspect
    if max(factors := [max(side // (3 * canvas), 1) for side in image.size]) > 1:
        image = image.reduce((factors[0], factors[1]))  # Averaging whole blocks first is cheap, and saves memory.
    return resized(image, canvas, canvas, "bilinear").numpy().tobytes(), aspect


def collate(images: Iterable[tuple[Record, Stretched]], canvas: int, names: Inventory) -> Batch:
    """Join images without holding them twice. `names` is asked only afterwards, when a source has counted itself."""
    pixels, aspects, labels, places = bytearray(), [], [], []
    for record, (content, aspect) in images:
        pixels += content
        aspects.append(aspect)
        labels.append(record.label)
        places.append(record.domain)
    flat = torch.from_numpy(np.frombuffer(pixels, np.uint8))
    stacked = rearrange(flat, "(b h w c) -> b c h w", b=len(aspects), h=canvas, w=canvas, c=3)
    return Batch(stacked, torch.tensor(aspects), indices(labels, names.classes), indices(places, names.domains))


def indices(names: Iterable[str | None], known: Sequence[str]) -> torch.Tensor:
    """Each name's place in `known`, or -1."""
    places: dict[str | None, int] = {name: index for index, name in enumerate(known)}
    return torch.tensor([places.get(name, -1) for name in names], dtype=torch.long)
