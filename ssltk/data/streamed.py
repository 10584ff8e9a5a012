"""A set that is read again on each pass, by any number of processes and workers, in constant memory."""

import random
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, cycle, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from ssltk.contracts.batch import Batch
from ssltk.contracts.context import Names
from ssltk.data.bands import RGB, Bands
from ssltk.data.canvas import Facts, as_batch, stretch
from ssltk.data.decoder import Unreadable, bytes_in_memory
from ssltk.data.records import Record
from ssltk.data.sources import Part, Source
from ssltk.data.unreadable import Skipped
from ssltk.data.workers import AHEAD, loaded
from ssltk.errors import UserError
from ssltk.hardware import distributed
from ssltk.seeds import derive

BLOCK_BYTES = 256 << 20
Place = tuple[int, int, int, int]
"""Where a reader stands: the pass, the part and record at which its block starts, and how much of the block is used."""
START: Place = (0, 0, 0, 0)


@dataclass
class Reader:
    """One of `readers` endless streams that between them hold each record once a pass."""

    parts: Sequence[Part]
    domain: str | None
    index: int
    readers: int
    seed: int
    block_size: int
    place: Place = START

    def __iter__(self) -> Iterator[Record]:
        first, part, record, used = self.place
        for number in count(first):
            for start, block in self._blocks(number, part, record):
                random.Random(derive(self.seed, "block", self.domain, self.index, number, start)).shuffle(block)
                for index in range(used, len(block)):
                    self.place = (number, *start, index + 1)
                    yield block[index]
                used = 0
                block.clear()
            part = record = used = 0

    def _blocks(self, number: int, part: int, record: int) -> Iterator[tuple[tuple[int, int], list[Record]]]:
        """Shuffling whole blocks, unlike a rolling buffer, leaves a place that four numbers describe."""
        block: list[Record] = []
        start, size = (part, record), 0
        for where, item in self._pass(number, part, record):
            if len(block) >= self.block_size or size >= BLOCK_BYTES:
                yield start, block
                start, block, size = where, [], 0
            block.append(item)
            size += bytes_in_memory(item.content)
        yield start, block

    def _pass(self, number: int, first_part: int, first_record: int) -> Iterator[tuple[tuple[int, int], Record]]:
        # Each part is cut into `readers` interleaved slices, and a reader takes the next len(parts) slices in line. So
        # one shard serves any number of readers, and with many shards only two of each reader's are shared.
        seed = derive(self.seed, "parts", self.domain, number)
        parts = random.Random(seed).sample(self.parts, len(self.parts))
        parts.sort(key=lambda part: part.random_access)
        shards = sum(not part.random_access for part in parts)
        for order, part in islice(enumerate(parts), first_part, None):
            low = self.index * shards - order * self.readers
            slices = range(max(low, 0), min(low + shards, self.readers)) if order < shards else (self.index,)
            if not slices:
                continue
            wanted = partial(self._is_own, number, slices, first_record if order == first_part else 0)
            with closing(part.select(wanted, seed, self.domain)) as records:
                yield from (((order, index), record) for index, record in records)

    def _is_own(self, number: int, slices: Sequence[int], first: int, index: int) -> bool:
        return index >= first and (index + number) % self.readers in slices


@dataclass
class _Delivery:
    batch: Batch | None
    places: dict[str, Place] = field(default_factory=dict)
    read: int = 0
    failures: list[tuple[str, str]] = field(default_factory=list)
    error: str = ""

    def pin_memory(self) -> "_Delivery":
        return self if self.batch is None else replace(self, batch=self.batch.pin_memory())


class StreamedFeed(IterableDataset):
    def __init__(
        self,
        source: Source,
        canvas: int,
        balanced: bool,
        seed: int,
        skipped: Skipped,
        workers: int,
        shuffle: int,
        bands: Bands = RGB,
    ) -> None:
        self.source, self.bands = source, bands
        self.canvas, self.seed, self.skipped, self.workers, self.shuffle = canvas, seed, skipped, workers, shuffle
        domains = source.domains
        self.names = Names(source.classes if source.counted else (), domains)
        self.count = source.length
        self.fingerprint = f"streamed:{source.fingerprint()}"
        self.groups: dict[str | None, Sequence[Part]] = {None: source.parts}
        if balanced:
            self.groups = {name: [x for x in source.parts if x.counts and x.counts.domains[name]] for name in domains}
        self.places: dict[str, Place] = {}
        self.pinned = False

    def keep_on(self, device: torch.device) -> None:
        self.pinned = device.type == "cuda"

    def batches(
        self, batch_size: int, step: int, position: Any = None, stopping: Callable[[], bool] = lambda: False
    ) -> Generator[Batch, None, None]:
        """Endless, unless the stream stalls while `stopping()` is true."""
        self.own, self.step = distributed.own_rows(batch_size // distributed.processes()), step
        self.rank, self.lanes = distributed.own_rows(1).start, max(self.workers, 1)
        self.readers = self.lanes * distributed.processes()
        self._restore(position or [])
        return self._received(loaded(self, self.workers, self.pinned, stopping=stopping))

    def _received(self, deliveries: Generator[_Delivery, None, None]) -> Generator[Batch, None, None]:
        with closing(deliveries):
            for delivery in deliveries:
                if delivery.batch is None:
                    raise UserError(delivery.error)
                self.places |= delivery.places
                self.skipped.note(delivery.read, delivery.failures)
                self.skipped.check(at_least=min(self.count or 1000, 1000))
                pixels = delivery.batch.pixels  # Unless pinning has copied them, their worker will overwrite them.
                yield replace(delivery.batch, pixels=pixels.clone()) if pixels.is_shared() else delivery.batch

    def position(self) -> dict[str, Any]:
        """This process's readers' places, as of the last batch handed out."""
        own = {key: place for key, place in self.places.items() if int(key.split(":")[0]) // self.lanes == self.rank}
        return {"readers": self.readers, "places": own}

    def __iter__(self) -> Iterator[_Delivery]:
        worker = get_worker_info()
        # A loader always begins with its first worker, which therefore takes the lane whose turn it is.
        lane = ((worker.id if worker else 0) + self.step) % self.lanes
        index = self.rank * self.lanes + lane
        readers = {}
        for group, (domain, parts) in enumerate(self.groups.items()):
            key, block = f"{index}:{group}", max(self.shuffle // len(self.groups), 1)
            readers[key] = Reader(parts, domain, index, self.readers, self.seed, block, self.places.get(key, START))
        streams = [iter(reader) for reader in readers.values()]
        # Touching new shared memory takes a worker a quarter as long as decoding, so it fills the same few buffers.
        buffers = cycle(self._buffer() for _ in range(AHEAD + 1)) if worker else (self._buffer() for _ in count())
        try:
            for buffer in buffers:
                yield self._deliver(streams, readers, buffer.share_memory_() if worker else buffer)
        except UserError as error:  # A loader would wrap it in a traceback.
            yield _Delivery(None, error=str(error))

    def _buffer(self) -> Tensor:
        shape = (self.own.stop - self.own.start, self.canvas, self.canvas, self.bands.count)
        return torch.from_numpy(np.empty(shape, self.bands.pixel_type))

    def _deliver(self, streams: list[Iterator[Record]], readers: dict[str, Reader], buffer: Tensor) -> _Delivery:
        facts: list[Facts] = []
        failures: list[tuple[str, str]] = []
        for row, canvas in enumerate(buffer.numpy(), start=self.own.start):
            for attempt, record in enumerate(streams[row % len(streams)]):
                try:
                    canvas[:], aspect = stretch(record, self.canvas, self.bands)
                    facts.append((aspect, record.label, record.domain))
                    break
                except Unreadable as error:
                    failures.append((record.name, str(error)))
                if attempt >= 10_000:
                    raise UserError(f"10,000 images in a row cannot be read, such as {': '.join(failures[-1])}.")
        places = {key: reader.place for key, reader in readers.items()}
        return _Delivery(as_batch(buffer, facts, self.names), places, len(facts) + len(failures), failures)

    def _restore(self, positions: list[dict[str, Any]]) -> None:
        saved = {key: tuple(place) for position in positions for key, place in position["places"].items()}
        if all(position["readers"] == self.readers for position in positions):
            self.places = saved
            return
        # Other readers cut the shards otherwise, so each domain begins its unfinished pass again.
        for group in range(len(self.groups)):
            number = min((place[0] for key, place in saved.items() if key.endswith(f":{group}")), default=0)
            self.places |= {f"{index}:{group}": (number, 0, 0, 0) for index in range(self.readers)}
