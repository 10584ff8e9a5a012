"""The interface behind which each kind of source stands."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

from ssltk import urls
from ssltk.data import decoder
from ssltk.data.records import Counts, Record
from ssltk.data.sources.labels import Naming, normalised, number_in
from ssltk.errors import UserError

Records = Generator[Record, None, Any]
"""A part's `read` may return the files that it passed over, by type."""


class Tally(NamedTuple):
    """What reading a part to its end has shown."""

    stored: Counts
    left_out: Counter[str]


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
    layout_is_given: bool = False
    """Commands that need no labels also read a source as flat, unasked."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Part(ABC):
    """One folder, table, shard or array. A kind gives `read`, with labels as they are stored, and `identity`.

    A part never changes. Its source swaps it for a counted one once it has been read through.
    """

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
    notes: Sequence[str] = ()
    left_out: Counter[str] = field(default_factory=Counter)
    """The files that were passed over, by type."""
    other_splits: tuple[str, ...] = ()
    minus_one_is_class: bool = False
    """Whether that was settled when it was packed."""
    exact_names: bool = False
    """Whether its labels are folders' names, or were settled when it was packed. Others are read as cells are."""

    # What the source that it belongs to makes of it.
    domain: str | None = None
    key_prefix: str = ""
    naming: Naming = field(default_factory=Naming)
    hide: Callable[[Record], bool] | None = None
    by_patient: bool = False
    """Whether a DICOM file that has no group is in its patient's."""

    @abstractmethod
    def read(self, seed: int | None = None) -> Records:
        """In the order stored or, given a seed and random access, in a random one."""

    @abstractmethod
    def identity(self) -> Iterator[object]:
        """What changes with the data, and not when it is moved or its URL is signed again."""

    def read_labels(self) -> Records:
        """As `read`, but the content and the mask may be left unread."""
        return self.read()

    @cached_property
    def name(self) -> str:
        return urls.cleaned(self.location)

    @property
    def counts(self) -> Counts | None:
        if self.stored is None:
            return None
        counts = self.stored.renamed(self._label, self._domain)
        if self._labels_are_values:
            counts.values = sum(count for name, count in self.stored.classes.items() if normalised(name))
        return replace(counts, domains=Counter({self.domain: counts.images})) if self.domain else counts

    def noting(self, *notes: str) -> Self:
        return replace(self, notes=(*self.notes, *notes))

    def knowing(self, tally: Tally) -> Self:
        return replace(self, length=tally.stored.images, stored=tally.stored, left_out=tally.left_out)

    def remarks(self) -> Sequence[str]:
        """Its notes, and any that reading it has added."""
        return self.notes

    def records(self, seed: int | None = None, finished: Callable[[Tally], None] | None = None) -> Records:
        """`finished` is told the counts if the records are read to their end."""
        return self._counting(self.read(seed), finished)

    def counted(self) -> Self:
        tallies: list[Tally] = []
        for _ in self._counting(self.read() if self.hide else self.read_labels(), tallies.append):
            pass
        return self.knowing(tallies[0])

    def select(
        self,
        wanted: Callable[[int], bool],
        seed: int | None = None,
        domain: str | None = None,
        finished: Callable[[Tally], None] | None = None,
    ) -> Generator[tuple[int, Record], None, None]:
        """Number the records, or those of one domain, and yield the wanted. Random access reads no others."""
        with closing(self.records(seed, finished)) as records:
            numbered = enumerate(record for record in records if domain in (None, record.domain))
            yield from ((number, record) for number, record in numbered if wanted(number))

    def _counting(self, stored_records: Records, finished: Callable[[Tally], None] | None) -> Records:
        counts, left_out = Counts(), self.left_out

        def read_through() -> Records:
            nonlocal left_out
            left_out = (yield from stored_records) or left_out

        with closing(stored_records):
            for stored in read_through():
                record = self._named(self._grouped(stored))
                if self.hide and record.is_annotated and self.hide(record):
                    stored, record = unlabelled(stored), unlabelled(record)
                counts.add(stored)
                yield record
        if self.length not in (None, counts.images):
            raise UserError(f"{self.name} holds {counts.images:,} images, where {self.length:,} were counted.")
        if finished:
            finished(Tally(counts, left_out))

    @property
    def _labels_are_values(self) -> bool:
        return self.naming.measurements and not self.exact_names

    def _grouped(self, record: Record) -> Record:
        patient = self.by_patient and not record.group and decoder.patient_of(record.content)
        return replace(record, group=patient) if patient else record

    def _named(self, record: Record) -> Record:
        if record.label and self._labels_are_values:
            record = replace(record, value=number_in(record.label, record.name))
        label = record.label and self._label(record.label)
        domain = self.domain or (record.domain and self._domain(record.domain))
        if self.key_prefix or label != record.label or domain != record.domain:
            record = replace(record, key=self.key_prefix + record.key, label=label, domain=domain)
        if record.labels or record.difficult:
            labels = record.labels and self._all_named(record.labels)
            record = replace(record, labels=labels, difficult=self._all_named(record.difficult))
        return record

    def _all_named(self, labels: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, map(self._label, labels))))

    def _label(self, stored: str) -> str | None:
        return self.naming.label(stored, self.exact_names)

    def _domain(self, stored: str) -> str | None:
        return self.naming.name(stored, self.exact_names)


def unlabelled(record: Record) -> Record:
    labels = None if record.labels is None else ()
    return replace(record, label=None, labels=labels, difficult=(), group=None, value=None, mask=None)
