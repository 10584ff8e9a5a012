"""Parts whose images can be read in any order."""

from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from ssltk.data import extras
from ssltk.data.records import Content, Counts, Record
from ssltk.data.sources.filenames import suffix_of
from ssltk.data.sources.parts import Part, Records, Tally, unlabelled


@dataclass(frozen=True, kw_only=True, eq=False)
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
        self,
        wanted: Callable[[int], bool],
        seed: int | None = None,
        domain: str | None = None,
        finished: Callable[[Tally], None] | None = None,
    ) -> Generator[tuple[int, Record], None, None]:
        order = self._order(seed)
        if domain is not None:
            order = (index for index in order if self._named(self.entry(index)).domain == domain)
        for number, index in enumerate(order):
            if wanted(number):
                record = self._named(self._grouped(self.loaded(index, self.entry(index))))
                hidden = self.hide and record.is_annotated and self.hide(record)
                yield number, unlabelled(record) if hidden else record

    def _order(self, seed: int | None) -> Iterator[int]:
        length = self.length or 0
        return iter(range(length)) if seed is None else map(int, np.random.default_rng(seed).permutation(length))


@dataclass(frozen=True, kw_only=True, eq=False)
class Files(Indexed):
    """Images whose names and labels are all known."""

    listed: Sequence[Record]
    load: Callable[[Record], Content] | None = None
    """Fetches a listed record's content, where that is no image file of its own."""
    load_mask: Callable[[Record], Content] | None = None

    @classmethod
    def of(cls, location: str, listed: Sequence[Record], **facts: Any) -> Self:
        extras.require({suffix_of(record.key) for record in listed})
        return cls(location=location, listed=listed, length=len(listed), stored=Counts.of(listed), **facts)

    def entry(self, index: int) -> Record:
        return self.listed[index]

    def loaded(self, index: int, entry: Record) -> Record:
        if self.load_mask and entry.mask is not None:
            entry = replace(entry, mask=self.load_mask(entry))
        return replace(entry, content=self.load(entry)) if self.load else entry

    def identity(self) -> Iterator[object]:
        if self.size is not None:
            yield self.size
        for record in self.listed:
            size = record.content.stat().st_size if isinstance(record.content, Path) and record.content.is_file() else 0
            yield record.key, record.label, record.labels, self.domain or record.domain, size
