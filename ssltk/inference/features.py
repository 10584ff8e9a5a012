"""The table of features, and filling it: from the cache where it can, and otherwise by running the models."""

import hashlib
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ssltk import console
from ssltk.contracts.evaluator import Tile
from ssltk.data.records import Record, as_digests
from ssltk.data.unreadable import Skipped
from ssltk.inference.cache import Cache
from ssltk.inference.forward import Augment, Output, Tap, forward
from ssltk.inference.framing import THUMBNAIL, Framed, as_thumbnails
from ssltk.inference.model import Model

LOOKED_UP_AT_ONCE, STORED_AT_ONCE, SECONDS_BETWEEN_STORES = 32, 16_384, 60
DIGEST, HEADER = 8, 8 + THUMBNAIL**2
"""An entry of the cache holds the pixels' digest, the thumbnail and then the vector."""


@dataclass(frozen=True, eq=False)
class FeatureTable:
    """One layer of one model, with a row for each readable image."""

    records: Sequence[Record]
    """Without the bytes or the pixels that they held."""
    vectors: Tensor
    """[images, dim], or [images, rows, columns, dim] by patch. Float32, on the CPU."""
    file_digests: np.ndarray
    pixel_digests: np.ndarray
    """Of the framed pixels. `neighbours` tells copies by them."""
    windows: Tensor | None = None
    """[images, 4], by patch only: where each frame lies in its image."""
    augmented: Tensor | None = None
    """[images, copies, dim], if copies were asked for."""
    thumbnails: Tensor | None = None
    """[images, side, side], uint8: each whole image in grey. `groups` tells near-duplicates by them too."""
    tiles: tuple[tuple[Tile, ...], ...] = ()
    """For each image, if a dense evaluator asked for them. Their masks index `mask_names`."""
    mask_names: tuple[str, ...] = ()
    cache_keys: np.ndarray | None = None
    """The whole digest of each file, by which the cache knows it."""
    reused: int = 0
    """How many of the images came from the cache."""

    def __len__(self) -> int:
        return len(self.records)

    @property
    def keys(self) -> list[str]:
        return [record.key for record in self.records]

    @property
    def domains(self) -> list[str | None]:
        return [record.domain for record in self.records]

    def take(self, rows: Sequence[int]) -> Self:
        columns = {name: x[list(rows)] for name, x in vars(self).items() if isinstance(x, Tensor | np.ndarray)}
        tiles = tuple(self.tiles[row] for row in rows) if self.tiles else ()
        return replace(self, records=[self.records[row] for row in rows], tiles=tiles, **columns)  # type: ignore[arg-type]


def extract(
    outputs: Sequence[Output],
    records: Iterable[Record],
    skipped: Skipped,
    cache: Cache | None = None,
    *,
    total: int | None = None,
    augment: Augment | None = None,
) -> dict[Output, FeatureTable]:
    """Decode each image at most once, for models that share their framing and bands. No two records share a key.

    Only pooled features of the plain images are cached: the others are too large to be worth keeping.
    """
    cached = cache is not None and not augment and all(tap.pool != "none" for _, tap in outputs)
    filling, unreadable = _Filling(outputs, cache if cached else None, augment), Skipped(max_share=None)
    with console.progress("features", total) as advance:

        def unknown() -> Iterator[Record]:
            remaining = iter(records)
            while some := list(islice(remaining, LOOKED_UP_AT_ONCE)):
                missing = filling.add(some, cache.digests(some) if cache else [record.digest() for record in some])
                advance(len(some) - len(missing))
                yield from missing

        try:
            for batch, vectors in forward(outputs, outputs[0][0].frame(unknown(), unreadable), augment, filling.needs):
                filling.fill(batch, vectors)
                advance(len(batch))
        finally:
            filling.store()
    tally, failed = skipped.for_one_set(), [filling.records[row].name for row, _ in filling.waiting.values()]
    tally.note(len(filling.records), [(name, unreadable.reasons.get(name, "unreadable")) for name in failed])
    tally.check()
    return filling.tables()


def remember(output: Output, tables: Sequence[FeatureTable], cache: Cache) -> None:
    """Put features in the cache that are the model's own, though they were worked out from another's."""
    prefix = _prefix(*output)
    for table in tables:
        assert table.cache_keys is not None and table.thumbnails is not None
        columns = table.cache_keys, table.pixel_digests.astype("<i8"), table.thumbnails.numpy(), table.vectors.numpy()
        rows = zip(*columns, strict=True)
        while some := list(islice(rows, STORED_AT_ONCE)):
            cache.put({prefix + key.tobytes(): b"".join(x.tobytes() for x in entry) for key, *entry in some})


def features_of(model: Model, records: Iterable[Record], skipped: Skipped | None = None) -> FeatureTable:
    """The pooled features, without the cache."""
    return extract([(model, Tap())], records, skipped or Skipped())[model, Tap()]


class _Filling:
    """The tables' rows as they arrive. They are bytes, which grow in place, unlike a list to be joined at the end."""

    def __init__(self, outputs: Sequence[Output], cache: Cache | None, augment: Augment | None) -> None:
        self.cache, self.augment = cache, augment
        self.shapes = {(model, tap): tuple(tap.example(model).shape[1:]) for model, tap in outputs}
        self.prefixes = {output: _prefix(*output) for output in outputs} if cache else {}
        self.values = {output: bytearray() for output in outputs}
        self.records: list[Record] = []
        self.files: list[bytes] = []
        self.pixels: list[bytes] = []
        self.thumbnails = bytearray()
        self.windows: list[tuple[float, ...]] = []
        self.waiting: dict[str, tuple[int, set[Model]]] = {}
        """By key, the row of each image that is yet to be computed, and the models that lack it."""
        self.entries: dict[bytes, bytes] = {}
        self.reused, self.stored_at = 0, time.monotonic()

    def add(self, records: list[Record], digests: list[bytes]) -> list[Record]:
        """Give each a row, and return those that the cache does not have."""
        keys = [prefix + digest for prefix in self.prefixes.values() for digest in digests]
        known = self.cache.get(keys) if self.cache else {}
        for record, digest in zip(records, digests, strict=True):
            row, lacking = len(self.records), set()
            self.records.append(record.without_content())
            self.files.append(digest)
            self.pixels.append(b"")
            self.thumbnails.extend(bytes(THUMBNAIL**2))
            self.windows.append((0.0, 0.0, 1.0, 1.0))
            for output in self.values:
                if known and (entry := known.get(self.prefixes[output] + digest)):
                    self.pixels[row] = entry[:DIGEST]
                    _write(self.thumbnails, row, entry[DIGEST:HEADER])
                    _write(self.values[output], row, entry[HEADER:])
                else:
                    lacking.add(output[0])
            if lacking:
                self.waiting[record.key] = row, lacking
            else:
                self.reused += 1
        return [record for record in records if record.key in self.waiting]

    def needs(self, model: Model, batch: list[Framed]) -> bool:
        return any(model in self.waiting[image.record.key][1] for image in batch)

    def fill(self, batch: list[Framed], vectors: dict[Output, Tensor]) -> None:
        rows = [self.waiting.pop(image.record.key)[0] for image in batch]
        for row, image in zip(rows, batch, strict=True):
            self.pixels[row], self.windows[row] = image.digest, image.window
            _write(self.thumbnails, row, image.thumbnail)
        for output, values in vectors.items():
            self.shapes[output] = tuple(values.shape[1:])
            for row, image, value in zip(rows, batch, map(np.ndarray.tobytes, values.numpy()), strict=True):
                _write(self.values[output], row, value)
                if self.cache:
                    self.entries[self.prefixes[output] + self.files[row]] = image.digest + image.thumbnail + value
        if len(self.entries) >= STORED_AT_ONCE or time.monotonic() - self.stored_at > SECONDS_BETWEEN_STORES:
            self.store()

    def store(self) -> None:
        if self.cache and self.entries:
            self.cache.put(self.entries)
        self.entries, self.stored_at = {}, time.monotonic()

    def tables(self) -> dict[Output, FeatureTable]:
        files, pixels, tables = as_digests(self.files), as_digests(self.pixels), {}
        thumbnails, keys = as_thumbnails(self.thumbnails), np.frombuffer(b"".join(self.files), "V16")
        for output, values in self.values.items():
            shape = (len(self.records), *self.shapes[output])
            values.extend(bytes(4 * math.prod(shape) - len(values)))
            vectors = torch.from_numpy(np.frombuffer(values, np.float32).reshape(shape))
            windows = torch.tensor(self.windows).view(-1, 4) if output[1].pool == "none" else None
            table = FeatureTable(
                self.records,
                vectors,
                files,
                pixels,
                windows,
                thumbnails=thumbnails,
                cache_keys=keys,
                reused=self.reused,
            )
            tables[output] = replace(table, vectors=vectors[:, 0], augmented=vectors[:, 1:]) if self.augment else table
        if not self.waiting:
            return tables
        readable = [row for row, record in enumerate(self.records) if record.key not in self.waiting]
        return {output: table.take(readable) for output, table in tables.items()}


def _write(values: bytearray, row: int, value: bytes) -> None:
    start = row * len(value)
    values.extend(bytes(max(start - len(values), 0)))
    values[start : start + len(value)] = value


def _prefix(model: Model, tap: Tap) -> bytes:
    """Of the keys in the cache. It holds the answer to made-up images, which shows a change in the model's code."""
    answer = tap.example(model).cpu().double()
    directions = torch.rand(answer.shape[1], generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    rounded = [f"{value:.3e}" for value in (answer @ directions).tolist()]  # The last bits vary with the threads.
    return hashlib.sha256(model.identity + ascii((HEADER, tap, answer.shape[1], rounded)).encode()).digest()[:12]
