"""A set that is decoded once and kept. Each batch is a function of the seed and the step."""

from collections.abc import Callable, Generator, Iterator
from itertools import count
from typing import Any

import torch
from torch import Tensor

from ssltk.contracts.batch import Batch
from ssltk.data import workers
from ssltk.data.bands import RGB, Bands
from ssltk.data.preloader import preload
from ssltk.data.sources import Source
from ssltk.data.unreadable import Skipped
from ssltk.errors import UserError
from ssltk.hardware import distributed
from ssltk.seeds import derive

GATHERING_WORKERS = 2


class CachedFeed:
    def __init__(
        self,
        source: Source,
        canvas: int,
        balanced: bool,
        seed: int,
        skipped: Skipped,
        bands: Bands = RGB,
        *,
        budget: float | None = None,
        must_fit: bool = False,
    ) -> None:
        self.source, self.canvas, self.seed, self.skipped, self.pinned = source, canvas, seed, skipped, False
        self.images, self.fingerprint = preload(source, canvas, bands, skipped, budget, must_fit)
        self.count: int | None = len(self.images)
        self.groups = [torch.arange(len(self.images))]
        if balanced:
            self.groups = [(self.images.domains == index).nonzero()[:, 0] for index in range(len(source.domains))]
            if empty := [name for name, rows in zip(source.domains, self.groups, strict=True) if not len(rows)]:
                raise UserError(f"no image of the domain '{empty[0]}' can be read.")

    def keep_on(self, device: torch.device) -> None:
        """Move the set to a GPU if it leaves three quarters of the free memory to the model."""
        if device.type != "cuda":
            return
        if self.images.pixels.nbytes < torch.cuda.mem_get_info(device)[0] / 4:
            self.images = self.images.to(device)
        else:
            self.pinned = True

    def batches(
        self, batch_size: int, step: int, position: Any = None, stopping: Callable[[], bool] = lambda: False
    ) -> Generator[Batch, None, None]:
        rows = self._rows(batch_size, step)
        if self.pinned:
            return workers.loaded(_Gathered(self.images), GATHERING_WORKERS, True, (x.tolist() for x in rows))
        return (self.images.take(chosen) for chosen in rows)

    def position(self) -> None:
        """The step says it all."""

    def _rows(self, batch_size: int, step: int) -> Iterator[Tensor]:
        share = batch_size // len(self.groups)
        passes = [self._passes(index, rows, step * share, share) for index, rows in enumerate(self.groups)]
        own = distributed.own_rows(batch_size // distributed.processes())
        # The domains take turns, so that each process gets all of them.
        return (torch.stack(by_group, dim=1).flatten()[own] for by_group in zip(*passes, strict=True))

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


class _Gathered:
    """A dataset whose indices are the rows of a batch."""

    def __init__(self, images: Batch) -> None:
        self.images = images

    def __getitem__(self, rows: list[int]) -> Batch:
        return self.images.take(torch.tensor(rows))
