"""Read images once, and keep the vectors of every layer and encoder that anybody asked for."""

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ssltk import console
from ssltk.contracts.batch import Batch
from ssltk.contracts.context import Context
from ssltk.contracts.encoder import Encoder, Framing
from ssltk.data.decoding import decode
from ssltk.data.records import Record
from ssltk.data.skipping import Skipped, readable
from ssltk.encoders.folding import folded
from ssltk.hardware import best_device
from ssltk.views.geometric import Crop, Flip

PIXELS_AT_ONCE = 8 * 224**2
THUMBNAIL = 72
Framed = tuple[Record, Tensor]


class Tap(NamedTuple):
    """A layer, and how its map becomes a vector: pooled to one place, or to about `pool_to` values."""

    layer: str = "features"
    pool: str = "average"
    pool_to: int | None = None

    def vectors(self, layers: dict[str, Tensor]) -> Tensor:
        layer = layers[self.layer].float()
        if layer.ndim == 2:
            return layer
        maps = layer if layer.ndim == 4 else rearrange(layer, "b n c -> b c n 1")
        places = max((self.pool_to or 0) / maps.shape[1], 1)
        side = round(math.sqrt(places)) if layer.ndim == 4 else round(places)
        pooling = F.adaptive_max_pool2d if self.pool == "max" else F.adaptive_avg_pool2d
        return pooling(maps, (min(side, maps.shape[2]), min(side, maps.shape[3]))).flatten(1)


@dataclass
class Extracted:
    records: list[Record] = field(default_factory=list)
    """Without their bytes."""
    vectors: dict[tuple[int, Tap], Tensor] = field(default_factory=dict)
    """By encoder and tap: [images, 1 + copies, dim], the plain image first."""
    thumbnails: dict[int, Tensor] = field(default_factory=dict)
    """Of a random choice of the images, by row."""

    def plain(self, tap: Tap) -> Tensor:
        """The first encoder's vectors of the images as they are."""
        return self.vectors[0, tap][:, 0]


def frame(records: Iterable[Record], framing: Framing, skipped: Skipped) -> Iterator[Framed]:
    # A JPEG is reduced while decoding only as far as leaves the resize to decide the pixels.
    side = max(2 * framing.side, 512)
    ahead = best_device().type != "cpu"
    return readable(records, lambda x: framing(decode(x.content, side)), skipped, torch.get_num_threads(), ahead)


@torch.no_grad()
def extract(
    encoders: Sequence[Encoder],
    images: Iterable[Framed],
    taps: Iterable[Tap] = (Tap(),),
    *,
    total: int | None = None,
    copies: int = 0,
    thumbnails: int = 0,
    quiet: bool = False,
) -> Extracted:
    """Always in float32, so that the features are those of the exported model. The encoders must be in eval mode."""
    device, result = next(encoders[0].parameters()).device, Extracted()
    buffers: dict[tuple[int, Tap], bytearray] = defaultdict(bytearray)  # These grow in place, unlike a list to join.
    generator, reservoir = torch.Generator().manual_seed(0), _Reservoir(thumbnails)
    with nullcontext(lambda count: None) if quiet else console.progress("features", total) as advance:
        for records, pixels in _batches(iter(images), 16 if device.type == "cuda" else 1):
            versions = _with_copies(pixels.to(device), copies, generator)
            if not result.records:
                encoders = [folded(encoder, versions[0]) for encoder in encoders]
            for number, encoder in enumerate(encoders):
                for tap, vectors in _tapped(encoder, versions, taps).items():
                    buffers[number, tap] += vectors.cpu().numpy().tobytes()
            reservoir.offer(pixels, len(result.records))
            result.records += [replace(x, content=b"") if isinstance(x.content, bytes) else x for x in records]
            advance(len(records))
    shape = (len(result.records), 1 + copies, -1)
    result.vectors = {
        key: torch.from_numpy(np.frombuffer(data, np.float32)).view(shape) for key, data in buffers.items()
    }
    result.thumbnails = dict(sorted(reservoir.kept, key=lambda item: item[0]))
    return result


def _tapped(encoder: Encoder, versions: list[Tensor], taps: Iterable[Tap]) -> dict[Tap, Tensor]:
    pooled = [{tap: tap.vectors(layers) for tap in taps} for layers in map(encoder, versions)]
    return {tap: torch.stack([vectors[tap] for vectors in pooled], dim=1) for tap in taps}


def _batches(images: Iterator[Framed], scale: int) -> Iterator[tuple[list[Record], Tensor]]:
    for first in images:
        batch = [first, *islice(images, min(max(scale * PIXELS_AT_ONCE // first[1][0].numel(), 8), 512) - 1)]
        yield [record for record, _ in batch], torch.stack([pixels for _, pixels in batch])


def _with_copies(pixels: Tensor, copies: int, generator: torch.Generator) -> list[Tensor]:
    """The same crops for every method, so that alignments and augmented probes can be compared between runs."""
    batch, context, versions = Batch.of(pixels), Context(size=pixels.shape[-1]), [pixels / 255]
    for _ in range(copies):
        cropped, _ = Crop(context, scale=(0.4, 1.0))(versions[0], batch, generator)
        versions.append(Flip(context)(cropped, batch, generator)[0])
    return versions


class _Reservoir:
    def __init__(self, size: int) -> None:
        self.size, self.random = size, random.Random(0)
        self.kept: list[tuple[int, Tensor]] = []

    def offer(self, pixels: Tensor, first_row: int) -> None:
        for row, image in enumerate(pixels if self.size else (), start=first_row):
            slot = row if row < self.size else self.random.randrange(row + 1)
            if slot < self.size:
                small = F.interpolate(image[None], min(THUMBNAIL, image.shape[-1]), mode="bilinear", antialias=True)
                self.kept[slot : slot + 1] = [(row, small[0])]
