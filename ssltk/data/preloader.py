"""Decode a whole set into memory, on all cores."""

import hashlib
import multiprocessing
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from ssltk import console
from ssltk.contracts.batch import Batch
from ssltk.data import workers
from ssltk.data.bands import Bands
from ssltk.data.canvas import Facts, as_batch, as_tensor, canvas_bytes, on_canvas
from ssltk.data.decoder import Unreadable
from ssltk.data.records import Record
from ssltk.data.resize import size_of
from ssltk.data.sources import Part, Source
from ssltk.data.sources.parts import Tally
from ssltk.data.unreadable import Skipped, readable
from ssltk.errors import UserError

WORTH_PROCESSES = 2000
"""Fewer images than this are decoded by threads, which start sooner but share the interpreter."""
CHUNK_BYTES = 1 << 20


class OverBudget(Exception):
    """The set has more images than were estimated, and they do not fit."""


class LargerThanCanvas(Exception):
    """The set has a larger image than any that the canvas was chosen by."""


class _Decoded(NamedTuple):
    pixels: bytes
    facts: Facts
    larger: bool


Place = tuple[int, int]
"""A part, and an image's number in it."""
Arriving = Generator[tuple[Place, _Decoded], None, None]
"""In no particular order."""


def preload(
    source: Source, canvas: int, bands: Bands, skipped: Skipped, budget: float | None = None, must_fit: bool = False
) -> tuple[Batch, str]:
    """All the readable images in the source's order, and the fingerprint of its content.

    It stops early once they take more than `budget` bytes or, with `must_fit`, at an image larger than the canvas.
    """
    decode, cores = partial(_decode, canvas=canvas, bands=bands, must_fit=must_fit), torch.get_num_threads()
    digests: dict[Place, bytes] = {}
    decode_all = _by_processes if _suits_processes(source, cores) else _by_threads
    arriving = decode_all(source, decode, skipped, cores, digests)
    pixels, places, facts = bytearray(), [], []
    with closing(arriving), console.progress("decoding", source.length) as advance:
        for place, image in arriving:
            if image.larger:
                raise LargerThanCanvas
            if budget is not None and len(pixels) + len(image.pixels) > budget:
                raise OverBudget
            pixels += image.pixels
            places.append(place)
            facts.append(image.facts)
            advance(1)
    order = sorted(range(len(places)), key=places.__getitem__)
    _reorder(np.frombuffer(pixels, np.uint8).reshape(-1, canvas_bytes(canvas, bands)), order)
    batch = as_batch(as_tensor(pixels, canvas, bands), [facts[row] for row in order], source)
    return replace(batch, indices=torch.arange(len(order))), _joined(digests[place] for place in sorted(digests))


def content_fingerprint(source: Source) -> str:
    """What `preload` gives, without decoding. It changes with any file, label or domain, but with no path."""
    return _joined(map(_digest, source.records()))


def _digest(record: Record) -> bytes:
    """Of the file's bytes, not its pixels: those may change with the version of a decoder."""
    return record.digest() + ascii((record.label, record.labels, record.domain)).encode()


def _joined(digests: Iterable[bytes]) -> str:
    whole = hashlib.sha256()
    for digest in digests:
        whole.update(digest)
    return f"cached:{whole.hexdigest()}"


def _decode(record: Record, canvas: int, bands: Bands, must_fit: bool) -> _Decoded:
    # A JPEG that was reduced to just the canvas would hide that it is larger.
    image = bands.load(record.content, canvas + 1 if must_fit else canvas)
    pixels, aspect = on_canvas(image, canvas, bands)
    larger = must_fit and max(size_of(image)) > canvas
    return _Decoded(pixels.tobytes(), (aspect, record.label, record.domain), larger)


def _suits_processes(source: Source, cores: int) -> bool:
    if cores == 1 or not workers.can_fork() or multiprocessing.current_process().daemon:
        return False
    if not all(part.suits_workers for part in source.parts):
        return False
    downloaded_twice = len(source.parts) < cores and any("://" in part.location for part in source.parts)
    return not downloaded_twice and source.estimated_count() >= WORTH_PROCESSES


def _by_threads(
    source: Source, decode: partial[_Decoded], skipped: Skipped, cores: int, digests: dict[Place, bytes]
) -> Arriving:
    def records() -> Iterator[Record]:
        for record in source.records():
            digests[0, len(digests)] = _digest(record)
            yield record

    for row, (_, image) in enumerate(readable(records(), decode, skipped, cores)):
        yield (0, row), image


@dataclass
class _Chunk:
    part: int
    images: list[tuple[int, _Decoded]] = field(default_factory=list)
    failures: list[tuple[int, str, str]] = field(default_factory=list)
    digests: dict[Place, bytes] = field(default_factory=dict)
    tally: Tally | None = None
    error: str | None = None


def _by_processes(
    source: Source, decode: partial[_Decoded], skipped: Skipped, cores: int, digests: dict[Place, bytes]
) -> Arriving:
    failures = []
    with closing(workers.loaded(_Share(source.parts, decode), cores)) as chunks:
        for chunk in chunks:
            if chunk.error:
                raise UserError(chunk.error)
            if chunk.tally:
                source.learn(chunk.part, chunk.tally)
            digests |= chunk.digests
            failures += [(chunk.part, *failure) for failure in chunk.failures]
            yield from (((chunk.part, index), image) for index, image in chunk.images)
    tally = skipped.for_one_set()
    tally.note(len(digests), [(name, reason) for _, _, name, reason in sorted(failures)])
    tally.check()


class _Share(IterableDataset):
    """A worker reads whole parts, since reading a tar of tiny images takes longer than decoding them."""

    def __init__(self, parts: Sequence[Part], decode: partial[_Decoded]) -> None:
        self.parts, self.decode = parts, decode

    def __iter__(self) -> Iterator[_Chunk]:
        worker = get_worker_info()
        assert worker
        count = worker.num_workers
        for number, part in enumerate(self.parts):
            sharers = count if part.random_access else max(count // len(self.parts), 1)
            turn = (worker.id - number * sharers) % count
            try:
                if turn < sharers:
                    yield from self._chunks(number, turn, sharers)
            except UserError as error:  # A loader would wrap it in a traceback.
                yield _Chunk(number, error=str(error))

    def _chunks(self, number: int, turn: int, sharers: int) -> Iterator[_Chunk]:
        part, chunk = self.parts[number], _Chunk(number)
        tallies: list[Tally] = []
        for index, record in part.select(lambda index: index % sharers == turn, finished=tallies.append):
            chunk.digests[number, index] = _digest(record)
            try:
                image = self.decode(record)
            except Unreadable as error:
                chunk.failures.append((index, record.name, str(error)))
                continue
            chunk.images.append((index, image))
            if len(chunk.images) * len(image.pixels) >= CHUNK_BYTES:
                yield chunk
                chunk = _Chunk(number)
        chunk.tally = next(iter(tallies), None)
        yield chunk


def _reorder(rows: np.ndarray, order: list[int]) -> None:
    """`rows[:] = rows[order]`, one cycle of the permutation at a time, so that the set is never held twice."""
    done = [row == source for row, source in enumerate(order)]
    for start in range(len(order)):
        if done[start]:
            continue
        first, row = rows[start].copy(), start
        while order[row] != start:
            rows[row], done[row] = rows[order[row]], True
            row = order[row]
        rows[row], done[row] = first, True
