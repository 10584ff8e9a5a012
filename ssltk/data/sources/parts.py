"""The interface behind which each kind of source stands."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np

from ssltk import urls
from ssltk.data.records import Content, Counts, Record
from ssltk.data.sources.labels import Naming
from ssltk.errors import UserError

Records = Generator[Record, None, None]


@dataclass(frozen=True)
class Options:
    """How the user asked for a source to be read. docs/data.md explains each."""

    layout: str = "auto"
    split: str | None = None
    """The split to take, "train" or "val", of a source that has several. None takes all."""
    named_splits: tuple[str, ...] = ()
    """Those named after "#", which must exist."""
    columns: Mapping[str, str | int] = field(default_factory=dict)
    root: str | None = None
    literal: bool = False


@dataclass(kw_only=True, eq=False)
class Part(ABC):
    """One folder, table, shard or array. A kind gives `read`, with labels as they are stored, and `identity`."""

    random_access: ClassVar[bool] = False
    suits_workers: ClassVar[bool] = True
    location: str
    """It may hold a password. Show `name`."""
    length: int | None = None
    stored: Counts | None = None
    """The labels as they are stored, from a manifest or from an earlier pass."""
    size: int | None = None
    shuffled: bool = False
    """Whether it holds a random part of its set, in random order."""
    notes: list[str] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    """The files that were passed over, by type."""
    other_splits: tuple[str, ...] = ()
    minus_one_is_class: bool = False
    """Whether that was settled when it was packed."""

    # What the source that it belongs to makes of it.
    domain: str | None = None
    key_prefix: str = ""
    naming: Naming = field(default_factory=Naming)
    hide: Callable[[Record], bool] | None = None

    @abstractmethod
    def read(self, seed: int | None = None) -> Records:
        """In the order stored or, given a seed and random access, in a random one."""

    @abstractmethod
    def identity(self) -> Iterator[object]:
        """What changes with the data, and not when it is moved or its URL is signed again."""

    def read_labels(self) -> Records:
        """As `read`, but the content may be empty."""
        return self.read()

    @cached_property
    def name(self) -> str:
        return urls.cleaned(self.location)

    @property
    def counts(self) -> Counts | None:
        if self.stored is None:
            return None
        counts = self.stored.renamed(self.naming.label, self.naming.domain)
        return replace(counts, domains=Counter({self.domain: counts.images})) if self.domain else counts

    def records(self, seed: int | None = None) -> Records:
        return self._counting(self.read(seed))

    def count(self) -> None:
        for _ in self._counting(self.read() if self.hide else self.read_labels()):
            pass

    def select(
        self, wanted: Callable[[int], bool], seed: int | None = None, domain: str | None = None
    ) -> Generator[tuple[int, Record], None, None]:
        """Number the records, or those of one domain, and yield the wanted. Random access reads no others."""
        with closing(self.records(seed)) as records:
            numbered = enumerate(record for record in records if domain in (None, record.domain))
            yield from ((number, record) for number, record in numbered if wanted(number))

    def _counting(self, stored_records: Records) -> Records:
        counts = Counts()
        with closing(stored_records):
            for stored in stored_records:
                record = self._named(stored)
                if self.hide and record.classes and self.hide(record):
                    stored, record = _unlabelled(stored), _unlabelled(record)
                counts.add(stored)
                yield record
        if self.length not in (None, counts.images):
            raise UserError(f"{self.name} holds {counts.images:,} images, where {self.length:,} were counted.")
        self.length, self.stored = counts.images, counts

    def _named(self, record: Record) -> Record:
        label = record.label and self.naming.label(record.label)
        domain = self.domain or (record.domain and self.naming.domain(record.domain))
        if self.key_prefix or label != record.label or domain != record.domain:
            record = replace(record, key=self.key_prefix + record.key, label=label, domain=domain)
        if record.labels or record.difficult:
            labels = record.labels and self._all_named(record.labels)
            record = replace(record, labels=labels, difficult=self._all_named(record.difficult))
        return record

    def _all_named(self, labels: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, map(self.naming.label, labels))))


@dataclass(kw_only=True, eq=False)
class Indexed(Part):
    """A part of known length whose images can be read in any order."""

    random_access: ClassVar[bool] = True

    @abstractmethod
    def entry(self, index: int) -> Record:
        """One record, whose content may be left to `loaded`."""

    def loaded(self, index: int, entry: Record) -> Record:
        return entry

    def read(self, seed: int | None = None) -> Records:
        return (self.loaded(index, self.entry(index)) for index in self._order(seed))

    def read_labels(self) -> Records:
        return (self.entry(index) for index in self._order(None))

    def select(
        self, wanted: Callable[[int], bool], seed: int | None = None, domain: str | None = None
    ) -> Generator[tuple[int, Record], None, None]:
        order = self._order(seed)
        if domain is not None:
            order = (index for index in order if self._named(self.entry(index)).domain == domain)
        for number, index in enumerate(order):
            if wanted(number):
                record = self._named(self.loaded(index, self.entry(index)))
                yield number, _unlabelled(record) if self.hide and record.classes and self.hide(record) else record

    def _order(self, seed: int | None) -> Iterator[int]:
        length = self.length or 0
        return iter(range(length)) if seed is None else map(int, np.random.default_rng(seed).permutation(length))


@dataclass(kw_only=True, eq=False)
class Files(Indexed):
    """Images whose names and labels are all known."""

    listed: Sequence[Record]
    load: Callable[[Record], Content] | None = None
    """Fetches a listed record's content, where that is no image file of its own."""

    def __post_init__(self) -> None:
        self.length, self.stored = len(self.listed), Counts.of(self.listed)

    def entry(self, index: int) -> Record:
        return self.listed[index]

    def loaded(self, index: int, entry: Record) -> Record:
        return replace(entry, content=self.load(entry)) if self.load else entry

    def identity(self) -> Iterator[object]:
        if self.size is not None:
            yield self.size
        for record in self.listed:
            size = record.content.stat().st_size if isinstance(record.content, Path) and record.content.is_file() else 0
            yield record.key, record.label, record.labels, self.domain or record.domain, size


def _unlabelled(record: Record) -> Record:
    return replace(record, label=None, labels=None if record.labels is None else (), difficult=())
