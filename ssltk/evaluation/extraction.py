"""Read images once, and keep the vectors of every layer and encoder that anybody asked for."""

import hashlib
import math
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ssltk import console
from ssltk.contracts.batch import Batch, to_floats
from ssltk.contracts.context import Context
from ssltk.contracts.encoder import Encoder
from ssltk.data.bands import RGB, Bands
from ssltk.data.records import Record
from ssltk.encoders.folding import folded
from ssltk.encoders.framing import Framed
from ssltk.views.geometric import Crop, Flip

PIXELS_AT_ONCE = 8 * 224**2
THUMBNAIL = 72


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
    digests: np.ndarray = field(default_factory=lambda: as_digests([]))
    """Of the pixels that the encoders saw, which a copy in another lossless format shares."""
    thumbnails: dict[int, Tensor] = field(default_factory=dict)
    """By row, of a random choice of the images in which the labelled ones come first."""

    def plain(self, tap: Tap) -> Tensor:
        """The first encoder's vectors of the images as they are."""
        return self.vectors[0, tap][:, 0]


def as_digests(digests: Iterable[bytes]) -> np.ndarray:
    """Eight bytes of each, as int64."""
    return np.fromiter((int.from_bytes(digest[:8], "little", signed=True) for digest in digests), np.int64)


def without_content(record: Record) -> Record:
    return record if isinstance(record.content, Path) else replace(record, content=b"")


@torch.no_grad()
def extract(
    encoders: Sequence[Encoder],
    images: Iterable[Framed],
    taps: Iterable[Tap] = (Tap(),),
    *,
    total: int | None = None,
    copies: int = 0,
    thumbnails: int = 0,
    bands: Bands = RGB,
    quiet: bool = False,
) -> Extracted:
    """Always in float32, so that the features are those of the exported model. The encoders must be in eval mode."""
    device, result = next(encoders[0].parameters()).device, Extracted()
    buffers: dict[tuple[int, Tap], bytearray] = defaultdict(bytearray)  # These grow in place, unlike a list to join.
    generator, chosen, digests = torch.Generator().manual_seed(0), _Thumbnails(thumbnails, bands), []
    with nullcontext(lambda count: None) if quiet else console.progress("features", total) as advance:
        for records, pixels in _batches(iter(images), 16 if device.type == "cuda" else 1):
            versions = _with_copies(pixels.to(device), copies, generator)
            if not result.records:
                encoders = [folded(encoder, versions[0]) for encoder in encoders]
            for number, encoder in enumerate(encoders):
                for tap, vectors in _tapped(encoder, versions, taps).items():
                    buffers[number, tap] += vectors.cpu().numpy().tobytes()
            digests += [hashlib.sha256(image).digest()[:8] for image in pixels.contiguous().numpy()]
            chosen.offer(records, pixels, len(result.records))
            result.records += map(without_content, records)
            advance(len(records))
    shape = (len(result.records), 1 + copies, -1)
    result.vectors = {
        key: torch.from_numpy(np.frombuffer(data, np.float32)).view(shape) for key, data in buffers.items()
    }
    result.digests, result.thumbnails = as_digests(digests), chosen.by_row()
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
    batch, context, versions = Batch.of(pixels), Context(size=pixels.shape[-1]), [to_floats(pixels)]
    for _ in range(copies):
        cropped, _ = Crop(context, scale=(0.4, 1.0))(versions[0], batch, generator)
        versions.append(Flip(context)(cropped, batch, generator)[0])
    return versions


class _Thumbnails:
    """Reservoir samples of the labelled images and of the others."""

    def __init__(self, size: int, bands: Bands) -> None:
        self.size, self.bands, self.random = size, bands, random.Random(0)
        self.seen = {True: 0, False: 0}
        self.kept: dict[bool, dict[int, tuple[int, Tensor]]] = {True: {}, False: {}}

    def offer(self, records: list[Record], pixels: Tensor, first_row: int) -> None:
        for index, record in enumerate(records if self.size else ()):
            labelled = bool(record.classes)
            seen = self.seen[labelled]
            self.seen[labelled] += 1
            slot = seen if seen < self.size else self.random.randrange(seen + 1)
            if slot < self.size:
                picture = self.bands.picture(pixels[index : index + 1])
                small = F.interpolate(picture, min(THUMBNAIL, picture.shape[-1]), mode="bilinear", antialias=True)
                self.kept[labelled][slot] = first_row + index, small[0]

    def by_row(self) -> dict[int, Tensor]:
        """A quarter of the places is kept for images without a label."""
        labelled, others = (self.random.sample(list(kept.values()), len(kept)) for kept in self.kept.values())
        labelled = labelled[: self.size - min(len(others), self.size // 4)]
        return dict(sorted([*labelled, *others][: self.size], key=lambda item: item[0]))
