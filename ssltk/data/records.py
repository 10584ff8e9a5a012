"""One image as a source yields it, and the counts over many."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from unicodedata import normalize


@dataclass(frozen=True, slots=True)
class Record:
    """An image that has not been decoded."""

    key: str
    """The path relative to its folder, or the key in its shard."""
    content: bytes | Path
    label: str | None = None
    domain: str | None = None
    labels: tuple[str, ...] | None = None
    difficult: tuple[str, ...] = ()
    path: str | None = None
    """In a packed shard, the file that it came from."""
    shard: str | None = None

    @property
    def name(self) -> str:
        """Enough for a person to find the image."""
        return f"{self.shard}: {self.path or self.key}" if self.shard else str(self.content)


@dataclass
class Census:
    count: int = 0
    classes: Counter[str] = field(default_factory=Counter)
    domains: Counter[str] = field(default_factory=Counter)

    @classmethod
    def of(cls, records: Iterable[Record]) -> "Census":
        census = cls()
        for record in records:
            census.add(record)
        return census

    def add(self, record: Record) -> None:
        self.count += 1
        for label in record.labels or (() if record.label is None else (record.label,)):
            self.classes[label] += 1
        if record.domain is not None:
            self.domains[record.domain] += 1

    def __add__(self, other: "Census") -> "Census":
        return Census(self.count + other.count, self.classes + other.classes, self.domains + other.domains)

    def __str__(self) -> str:
        text = f"{self.count:,} images, " + (_tally(self.classes, "class", "classes") or "no labels")
        return f"{text}, {_tally(self.domains, 'domain', 'domains')}" if self.domains else text


def clean_name(name: object) -> str | None:
    """A class or domain as text, the same however a file system composed its accents. Blank is no name."""
    return (normalize("NFC", str(name)).replace("\0", "").strip() or None) if name is not None else None


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    """Sorted, with whole numbers in their numeric order."""
    return tuple(
        sorted(names, key=lambda name: (0, int(name), name) if re.fullmatch(r"\d{1,18}", name) else (1, 0, name))
    )


def _tally(counts: Counter[str], one: str, many: str) -> str:
    if not counts:
        return ""
    names = in_order(counts)
    shown = names if len(names) <= 4 else names[:2]
    listed = ", ".join(f"{name} {counts[name]:,}" for name in shown) + ("" if shown == names else ", ...")
    return f"{len(names):,} {one if len(names) == 1 else many} ({listed})"
