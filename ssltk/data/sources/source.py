"""A set of images: any number of shards and lists of files."""

import hashlib
import os
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np

from ssltk import console
from ssltk.data import decoding, remote
from ssltk.data.records import Census, Record, in_order
from ssltk.data.shards import Shard

PEEK = 64


@dataclass
class Files:
    """Images on disk, whose names are all known and which can be read in any order."""

    location: str
    listed: Sequence[Record]
    left_out: Counter[str] = field(default_factory=Counter)
    shuffled = False

    @cached_property
    def census(self) -> Census | None:
        return Census.of(self.listed)

    def records(self, seed: int | None = None) -> Iterator[Record]:
        order = range(len(self.listed)) if seed is None else np.random.default_rng(seed).permutation(len(self.listed))
        yield from (self.listed[index] for index in order)


Part = Shard | Files


class Source:
    def __init__(self, name: str, parts: Sequence[Part]) -> None:
        self.name, self.parts = name, parts

    def records(self) -> Iterator[Record]:
        for part in self.parts:
            yield from part.records()

    @property
    def counted(self) -> bool:
        """Whether `census` is at hand without reading anything."""
        return all(part.census for part in self.parts)

    @cached_property
    def census(self) -> Census:
        uncounted = [part for part in self.parts if not part.census]
        if uncounted:
            with console.progress("counting", len(uncounted)) as advance:
                for part in uncounted:
                    part.census = Census.of(part.records())
                    advance(1)
        return sum((part.census for part in self.parts if part.census), Census())

    @cached_property
    def first(self) -> list[Record]:
        """A few images, to judge the rest by. They come from each domain that the recipe names."""
        found: dict[str | None, list[Record]] = {}
        for part in self.parts:
            seen = found.setdefault(part.domain if isinstance(part, Shard) else part.location, [])
            if len(seen) < PEEK:
                with closing(part.records(seed=0)) as records:  # type: ignore[type-var]
                    seen += islice(records, PEEK - len(seen))
        return [record for seen in found.values() for record in seen]

    @cached_property
    def domains(self) -> tuple[str, ...]:
        worth_counting = self.counted or any(record.domain for record in self.first)
        return in_order(self.census.domains) if worth_counting else ()

    @cached_property
    def classes(self) -> tuple[str, ...]:
        return in_order(self.census.classes)

    def estimated_count(self) -> float:
        """Never reads more than the first few images. Without any sizes to go by, it is infinite."""
        if self.counted:
            return self.census.count
        contents = [record.content for record in self.first if isinstance(record.content, bytes)]
        mean_bytes = sum(map(len, contents)) / max(len(contents), 1) + 768  # A tar's header and padding.
        unknown = [part for part in self.parts if isinstance(part, Shard) and not part.census]
        one_size = unknown[0].size or _remote_size(unknown[0].location)
        known = sum(part.census.count for part in self.parts if part.census)
        return known + sum(part.size or one_size for part in unknown) / mean_bytes

    def longest_side(self) -> int:
        return max((max(size) for record in self.first if (size := decoding.size_of(record.content))), default=0)

    def sample(self, limit: int) -> Iterator[Record]:
        """Every image or, of a larger set, a seeded random choice of `limit`."""
        if self.census.count <= limit:
            yield from self.records()
            return
        total, seen = self.census.count, 0
        chosen = np.sort(random.Random(0).sample(range(total), limit))
        for part in self.parts:
            assert part.census
            start, stop = np.searchsorted(chosen, [seen, seen + part.census.count])
            wanted = range(stop - start) if part.shuffled else set((chosen[start:stop] - seen).tolist())
            if wanted:
                with closing(part.records()) as records:  # type: ignore[type-var]
                    yield from (item for index, item in enumerate(islice(records, max(wanted) + 1)) if index in wanted)
            seen += part.census.count

    def fingerprint(self) -> str:
        """Changes with any name, label or size, but not when the set is moved or copied."""
        digest = hashlib.sha1()
        for part in self.parts:
            if isinstance(part, Shard):
                digest.update(ascii((os.path.basename(part.location), part.size, part.domain)).encode())
                continue
            for record in part.listed:
                size = record.content.stat().st_size if _is_file(record.content) else 0  # type: ignore[union-attr]
                digest.update(ascii((record.key, record.label, record.labels, record.domain, size)).encode())
        return digest.hexdigest()

    def __str__(self) -> str:
        found = str(self.census) if self.counted else f"{len(self.parts):,} shards, not counted"
        left_out = sum((part.left_out for part in self.parts), Counter[str]())
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in left_out.most_common())
        return f"{self.name}: {found}" + (f"; left out for their type: {kinds}" if kinds else "")


def _is_file(content: bytes | Path) -> bool:
    return isinstance(content, Path) and content.is_file()


def _remote_size(url: str) -> float:
    try:
        return remote.filesystem(url).size(url) or float("inf")
    except OSError:
        return float("inf")
