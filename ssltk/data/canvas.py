"""Stretch decoded images to one square canvas, so that a batch is one tensor."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from ssltk.contracts.batch import Batch
from ssltk.contracts.context import Inventory
from ssltk.data.bands import RGB, Bands
from ssltk.data.records import Record
from ssltk.data.resize import Pixels, as_image, resized, size_of

Stretched = tuple[np.ndarray, float]
"""[canvas, canvas, channels], and the image's true aspect."""
Facts = tuple[float, str | None, str | None]
"""An image's aspect, label and domain."""


def stretch(record: Record, canvas: int, bands: Bands = RGB) -> Stretched:
    return on_canvas(bands.load(record.content, canvas), canvas, bands)


def on_canvas(image: Pixels, canvas: int, bands: Bands) -> Stretched:
    width, height = size_of(image)
    factors = (max(width // (3 * canvas), 1), max(height // (3 * canvas), 1))
    if factors != (1, 1) and not bands.ranges:
        image = as_image(image).reduce(factors)  # Averaging whole blocks first is cheap, and saves memory.
    fits = size_of(image) == (canvas, canvas)
    pixels = np.asarray(image) if fits else resized(image, canvas, canvas, "bilinear").numpy()
    return (pixels.repeat(bands.count, 2) if pixels.shape[2] == 1 else np.ascontiguousarray(pixels)), width / height


def canvas_bytes(canvas: int, bands: Bands) -> int:
    return canvas**2 * bands.count * np.dtype(bands.pixel_type).itemsize


def collate(images: Iterable[tuple[Record, Stretched]], canvas: int, names: Inventory, bands: Bands = RGB) -> Batch:
    """Join images without holding them twice. `names` is asked only afterwards, when a source has counted itself."""
    pixels, facts = bytearray(), []
    for record, (values, aspect) in images:
        pixels += values.data
        facts.append((aspect, record.label, record.domain))
    return as_batch(as_tensor(pixels, canvas, bands), facts, names)


def as_batch(pixels: Tensor, facts: Sequence[Facts], names: Inventory) -> Batch:
    """`pixels` are [images, canvas, canvas, channels], and stay in that order in memory."""
    return Batch(
        rearrange(pixels, "b h w c -> b c h w"),
        torch.tensor([aspect for aspect, _, _ in facts]),
        indices((label for _, label, _ in facts), names.classes),
        indices((domain for _, _, domain in facts), names.domains),
    )


def as_tensor(pixels: bytearray, canvas: int, bands: Bands) -> Tensor:
    return torch.from_numpy(np.frombuffer(pixels, bands.pixel_type).reshape(-1, canvas, canvas, bands.count))


def indices(names: Iterable[str | None], known: Sequence[str]) -> torch.Tensor:
    """Each name's place in `known`, or -1."""
    places: dict[str | None, int] = {name: index for index, name in enumerate(known)}
    return torch.tensor([places.get(name, -1) for name in names], dtype=torch.long)
