"""A set of images, made of any number of parts."""

import hashlib
import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, islice

import numpy as np

from ssltk import console
from ssltk.data import decoder
from ssltk.data.records import Counts, Record, as_digests, in_order
from ssltk.data.sources import remote, splits
from ssltk.data.sources.parts import Part, Records, Tally

PEEK = 64
_SIZES_ASKED = 32
_HAS: dict[str, Callable[[Record], bool]] = {
    "labelled": lambda record: bool(record.classes),
    "masks": lambda record: record.mask is not None,
    "values": lambda record: record.value is not None,
}
"""What each of the fields of `Counts` counts."""


class Source:
    def __init__(self, name: str, parts: Sequence[Part]) -> None:
        self.name, self.parts = name, list(parts)
        self._counts: Counts | None = None
        self.with_all_labels = self

    def records(self) -> Records:
        return _with_unique_keys(chain.from_iterable(map(self.read_part, range(len(self.parts)))))

    def read_part(self, index: int, seed: int | None = None) -> Records:
        return self.parts[index].records(seed, partial(self.learn, index))

    def learn(self, index: int, tally: Tally) -> None:
        """Keep the counts of a part that has been read through."""
        self.parts[index] = self.parts[index].knowing(tally)

    @property
    def counted(self) -> bool:
        """Whether `count` has nothing left to read."""
        return all(part.stored is not None for part in self.parts)

    def count(self) -> Counts:
        """Count the images, classes and domains. This reads each part whose labels are not yet known."""
        if self._counts is None:
            self._count_parts([index for index, part in enumerate(self.parts) if part.stored is None])
            self._counts = Counts.total(counts for part in self.parts if (counts := part.counts))
        return self._counts

    @property
    def length(self) -> int | None:
        """The number of images, if it is known without reading any."""
        lengths = [part.length for part in self.parts if part.length is not None]
        return sum(lengths) if len(lengths) == len(self.parts) else None

    def count_images(self) -> int:
        """Cheaper than `count` where an index gives the lengths but not the labels."""
        self._count_parts([index for index, part in enumerate(self.parts) if part.length is None])
        return self.length or 0

    @cached_property
    def first(self) -> list[Record]:
        """A few images, to judge the rest by. They come from each domain that the recipe names."""
        found: dict[str | None, list[Record]] = {}
        for index, part in enumerate(self.parts):
            seen = found.setdefault(part.location if part.random_access else part.domain, [])
            if len(seen) < PEEK:
                with closing(self.read_part(index, seed=0)) as records:
                    seen += islice(records, PEEK - len(seen))
        return [record for seen in found.values() for record in seen]

    @cached_property
    def domains(self) -> tuple[str, ...]:
        worth_counting = self.counted or any(record.domain for record in self.first)
        return in_order(self.count().domains) if worth_counting else ()

    @cached_property
    def classes(self) -> tuple[str, ...]:
        return in_order(self.count().classes)

    @property
    def has_validation_split(self) -> bool:
        """Whether opening the same source with split="val" gives images that were set aside for validation."""
        return all("val" in map(splits.role_of, part.other_splits) for part in self.parts)

    def estimated_count(self) -> float:
        """Never reads more than the first few images. Without any sizes to go by, it is infinite."""
        if self.length is not None:
            return self.length
        contents = [record.content for record in self.first if isinstance(record.content, bytes)]
        mean_bytes = sum(map(len, contents)) / max(len(contents), 1) + 768  # A tar's header and padding.
        unknown = [part for part in self.parts if part.length is None]
        one_size = unknown[0].size or remote.size_of(unknown[0].location) or math.inf
        known = sum(part.length or 0 for part in self.parts)
        return known + sum(part.size or one_size for part in unknown) / mean_bytes

    def longest_side(self) -> int:
        return max((max(size) for record in self.first if (size := decoder.size_of(record.content))), default=0)

    def sample(self, limit: int, labelled_first: bool = True) -> Records:
        """Every image or, of a larger set, a seeded random choice of `limit`, with as many labelled ones as fit."""
        if self.count_images() <= limit:
            return self.records()
        if labelled_first and (self.counted or not all(record.is_annotated for record in self.first)):
            counts = self.count()
            kind = next((kind for kind in _HAS if getattr(counts, kind)), "labelled")
            if 0 < getattr(counts, kind) < counts.images:
                return _with_unique_keys(self._labelled_sample(limit, kind))
        return _with_unique_keys(self._uniform_sample(limit))

    def without_labels(self, hide: Callable[[Record], bool]) -> "Source":
        """The same images, with no label of any kind on those for which `hide` is true. It sees only those with one."""
        source = Source(self.name, [replace(part, hide=hide, stored=None) for part in self.parts])
        source.with_all_labels = self
        if self.counted:
            source.count()
        return source

    def beside(self, other: "Source") -> "Source":
        """With cells that name one of the other's folders read as that folder's class. Mostly it is the same source."""
        naming = self.parts[0].naming
        added = other.parts[0].naming.folders - naming.folders
        if all(part.exact_names for part in self.parts) or all(naming.name(name) == name for name in added):
            return self
        naming = replace(naming, folders=naming.folders | added)
        return Source(self.name, [replace(part, naming=naming) for part in self.parts])

    def labelled_digests(self) -> np.ndarray:
        """Of the files of all its labelled images. Nothing is decoded."""
        digests = []
        with console.progress("labels", self.length) as advance:
            for record in self.records():
                if record.classes:
                    digests.append(record.digest())
                advance(1)
        return as_digests(digests)

    def fingerprint(self) -> str:
        """Changes with any name, label or size, but not when the set is moved or its URLs are signed again."""
        parts = self.with_all_labels.parts
        unsized = [part for part in parts if part.size is None and remote.is_url(part.location)]
        asked = unsized[:: math.ceil(len(unsized) / _SIZES_ASKED) or 1]  # Each size costs a request.
        sizes = remote.sizes_of([part.location for part in asked])
        return _hashed(chain(chain.from_iterable(part.identity() for part in parts), sizes))

    def __str__(self) -> str:
        if self.counted:
            found = str(self.count())
        elif self.length is None:
            found = f"{len(self.parts):,} shards, not counted"
        else:
            found = f"{self.length:,} images, labels not counted"
        notes = [note for part in self.parts for note in part.remarks()]
        if self.parts:
            notes += self.parts[0].naming.notes(stored_in(self.parts, exact=False), stored_in(self.parts, exact=True))
        if left_out := sum((part.left_out for part in self.parts), Counter[str]()):
            kinds = ", ".join(f"{count:,} {kind}" for kind, count in left_out.most_common())
            notes.append(f"left out for their type: {kinds}")
        return "; ".join([f"{self.name}: {found}", *dict.fromkeys(notes)])

    def _count_parts(self, indices: Sequence[int]) -> None:
        if indices:
            with console.progress("counting", len(indices)) as advance:
                for index in indices:
                    self.parts[index] = self.parts[index].counted()
                    advance(1)

    def _uniform_sample(self, limit: int) -> Iterator[Record]:
        for part, wanted in zip(self.parts, _choose([part.length or 0 for part in self.parts], limit), strict=True):
            if part.shuffled:
                wanted = set(range(len(wanted)))
            if wanted:
                with closing(part.select(wanted.__contains__)) as selected:
                    yield from (record for _, record in islice(selected, len(wanted)))

    def _labelled_sample(self, limit: int, kind: str) -> Iterator[Record]:
        counts = [part.counts or Counts() for part in self.parts]
        room = max(limit - getattr(self.count(), kind), 0)
        with_label = _choose([getattr(each, kind) for each in counts], limit - room)
        without = _choose([each.images - getattr(each, kind) for each in counts], room)
        for part, *wanted in zip(self.parts, without, with_label, strict=True):
            seen = [0, 0]
            for record in part.records() if any(wanted) else ():
                side = int(_HAS[kind](record))
                if seen[side] in wanted[side]:
                    yield record
                seen[side] += 1


def stored_in(parts: Iterable[Part], exact: bool) -> Counts:
    """The labels that are known of the parts whose names are exact, or of the others."""
    return Counts.total(part.stored for part in parts if part.stored and part.exact_names == exact)


def _choose(lengths: Sequence[int], count: int) -> Iterator[set[int]]:
    """A seeded choice of `count` places among all, as the places within each length."""
    chosen, seen = np.sort(random.Random(0).sample(range(sum(lengths)), count)), 0
    for length in lengths:
        start, stop = np.searchsorted(chosen, [seen, seen + length])
        yield set((chosen[start:stop] - seen).tolist())
        seen += length


def _with_unique_keys(records: Iterable[Record]) -> Records:
    """Opening prefixes the keys of parts that it sees to share some. This catches what a look at a stream cannot."""
    seen: set[str] = set()
    repeats = Counter[str]()
    for record in records:
        if record.key in seen:
            key = f"{record.shard}/{record.key}" if record.shard else record.key
            repeats[key] += 1
            record = replace(record, key=f"{key}#{repeats[key]}" if key in seen else key)
        seen.add(record.key)
        yield record


def _hashed(facts: Iterable[object]) -> str:
    digest = hashlib.sha1()
    for fact in facts:
        digest.update(ascii(fact).encode())
    return digest.hexdigest()
