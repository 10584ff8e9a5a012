"""A set that is decoded once and kept. Each batch is a function of the seed and the step."""

import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from ssltk import console, distributed
from ssltk.contracts.batch import Batch
from ssltk.data.bands import RGB, Bands
from ssltk.data.canvas import Stretched, collate, stretch
from ssltk.data.records import Record
from ssltk.data.skipping import Skipped, readable
from ssltk.data.sources import Source
from ssltk.errors import UserError
from ssltk.seeds import derive


class CachedFeed:
    def __init__(
        self, source: Source, canvas: int, balanced: bool, seed: int, skipped: Skipped, bands: Bands = RGB
    ) -> None:
        self.seed, self.canvas, self._checksum = seed, canvas, 0
        decoded = readable(
            source.records(), partial(stretch, canvas=canvas, bands=bands), skipped, torch.get_num_threads()
        )
        self.images = collate(self._watched(decoded, source), canvas, source, bands)
        self.count: int | None = len(self.images)
        self.fingerprint = f"{source.fingerprint()}-{self._checksum:08x}"
        self.groups = [torch.arange(len(self.images))]
        if balanced:
            self.groups = [(self.images.domains == index).nonzero()[:, 0] for index in range(len(source.domains))]
            if empty := [name for name, rows in zip(source.domains, self.groups, strict=True) if not len(rows)]:
                raise UserError(f"no image of the domain '{empty[0]}' can be read.")

    def keep_on(self, device: torch.device) -> None:
        """Move the set to a GPU if it leaves three quarters of the free memory to the model."""
        if device.type == "cuda" and self.images.pixels.nbytes < torch.cuda.mem_get_info(device)[0] / 4:
            self.images = self.images.to(device)

    def batches(self, batch_size: int, step: int, position: Any = None) -> Iterator[Batch]:
        share = batch_size // len(self.groups)
        passes = [self._passes(index, rows, step * share, share) for index, rows in enumerate(self.groups)]
        own = distributed.own_rows(batch_size // distributed.processes())
        for by_group in zip(*passes, strict=True):
            yield self.images.take(torch.stack(by_group, dim=1).flatten()[own])  # Each process gets every domain.

    def position(self) -> None:
        """The step says it all."""

    def _passes(self, group: int, rows: Tensor, taken: int, share: int) -> Iterator[Tensor]:
        first, skip = divmod(taken, len(rows))
        queue = rows[:0]
        for index in count(first):
            generator = torch.Generator().manual_seed(derive(self.seed, "order", group, index))
            queue = torch.cat([queue, rows[torch.randperm(len(rows), generator=generator)][skip:]])
            skip = 0
            while len(queue) >= share:
                yield queue[:share]
                queue = queue[share:]

    def _watched(
        self, images: Iterable[tuple[Record, Stretched]], source: Source
    ) -> Iterator[tuple[Record, Stretched]]:
        with console.progress("decoding", source.census.count if source.counted else None) as advance:
            for record, stretched in images:
                # The file's bytes, not its pixels: those may change with the version of Pillow.
                content = record.content if isinstance(record.content, bytes) else record.content.read_bytes()
                self._checksum = zlib.crc32(content + ascii((record.label, record.domain)).encode(), self._checksum)
                advance(1)
                yield record, stretched
