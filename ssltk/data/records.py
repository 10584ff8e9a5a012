"""One image as a source yields it, and the counts over many."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from unicodedata import normalize

import numpy as np

Content = bytes | Path | np.ndarray
"""A file's bytes, a file, or pixels as [height, width] or [height, width, bands]."""


@dataclass(frozen=True, slots=True)
class Record:
    """An image that has not been decoded."""

    key: str
    """The path relative to its folder, the key in its shard, or its row. No two images of a source share one."""
    content: Content
    label: str | None = None
    domain: str | None = None
    labels: tuple[str, ...] | None = None
    difficult: tuple[str, ...] = ()
    path: str | None = None
    """In a packed shard, the file that it came from."""
    shard: str | None = None
    """The file or object that holds it among other images."""
    group: str | None = None
    """Images that share one, such as a patient's, stay on one side of every split. See `opaque`."""
    value: float | None = None
    """A number to predict."""
    mask: Content | None = None
    """A label for each pixel, not yet decoded."""

    @property
    def name(self) -> str:
        """Enough for a person to find the image."""
        if self.shard:
            return f"{self.shard}: {self.path or self.key}"
        return str(self.content) if isinstance(self.content, Path) else self.key

    @property
    def classes(self) -> tuple[str, ...]:
        """Its one label, or its several, or none."""
        return self.labels or (() if self.label is None else (self.label,))

    @property
    def is_annotated(self) -> bool:
        """Whether it has a label of any kind: a class, a value or a mask."""
        return bool(self.classes) or self.value is not None or self.mask is not None

    def without_content(self) -> "Record":
        """To keep for long. A file can be read again by its path. The mask stays."""
        return self if isinstance(self.content, Path) else replace(self, content=b"")

    def digest(self) -> bytes:
        """Sixteen bytes that exact copies share, whatever their names and labels."""
        if isinstance(self.content, np.ndarray):
            digest = hashlib.sha256(f"{self.content.dtype.str}{self.content.shape}".encode())
            digest.update(self.content.tobytes())
        elif isinstance(self.content, bytes):
            digest = hashlib.sha256(self.content)
        else:
            try:
                with self.content.open("rb") as file:
                    digest = hashlib.file_digest(file, "sha256")
            except OSError:  # It is a copy of nothing, and is reported when it is decoded.
                digest = hashlib.sha256(ascii(self.key).encode())
        return digest.digest()[:16]


@dataclass
class Counts:
    """How many images there are: in all, of each class, of each domain, and with a class, a value or a mask."""

    images: int = 0
    classes: Counter[str] = field(default_factory=Counter)
    domains: Counter[str] = field(default_factory=Counter)
    labelled: int = 0
    values: int = 0
    masks: int = 0

    @classmethod
    def of(cls, records: Iterable[Record]) -> "Counts":
        counts = cls()
        for record in records:
            counts.add(record)
        return counts

    @classmethod
    def total(cls, parts: Iterable["Counts"]) -> "Counts":
        total = cls()
        for part in parts:
            total.images += part.images
            total.classes.update(part.classes)
            total.domains.update(part.domains)
            total.labelled += part.labelled
            total.values += part.values
            total.masks += part.masks
        return total

    def add(self, record: Record) -> None:
        self.images += 1
        self.values += record.value is not None
        self.masks += record.mask is not None
        if classes := record.classes:
            self.labelled += 1
            for name in classes:
                self.classes[name] += 1
        if record.domain is not None:
            self.domains[record.domain] += 1

    def renamed(self, label: Callable[[str], str | None], domain: Callable[[str], str | None]) -> "Counts":
        classes = _renamed(self.classes, label)
        lost = self.classes.total() - classes.total()
        domains = _renamed(self.domains, domain)
        return replace(self, classes=classes, domains=domains, labelled=max(self.labelled - lost, 0))

    def __str__(self) -> str:
        kinds = [_tally(self.classes, "class", "classes")]
        kinds += [f"{count:,} with a {kind}" for kind, count in (("value", self.values), ("mask", self.masks)) if count]
        facts = [f"{self.images:,} images", ", ".join(filter(None, kinds)) or "no labels"]
        if self.domains:
            facts.append(_tally(self.domains, "domain", "domains"))
        if 0 < self.labelled < self.images:
            facts.append(f"{self.images - self.labelled:,} without a label")
        return ", ".join(facts)


def as_digests(digests: Iterable[bytes]) -> np.ndarray:
    """Eight bytes of each, as int64."""
    return np.fromiter((int.from_bytes(digest[:8], "little", signed=True) for digest in digests), np.int64)


def clean_name(name: object) -> str | None:
    """A class or domain as text, the same however a file system composed its accents. Blank is no name."""
    return (normalize("NFC", str(name)).replace("\0", "").strip() or None) if name is not None else None


def opaque(name: str | None) -> str | None:
    """A group's name may be a patient's ID, so only a number stands for it. Since a guess can be checked against that
    number, it is not written either."""
    return name and str(int.from_bytes(hashlib.sha256(name.encode(errors="replace")).digest()[:7]))


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    """Sorted, with whole numbers in their numeric order."""
    return tuple(
        sorted(names, key=lambda name: (0, int(name), name) if re.fullmatch(r"\d{1,18}", name) else (1, 0, name))
    )


def _renamed(counts: Counter[str], rename: Callable[[str], str | None]) -> Counter[str]:
    renamed = Counter[str]()
    for name, count in counts.items():
        if (new_name := rename(name)) is not None:
            renamed[new_name] += count
    return renamed


def _tally(counts: Counter[str], one: str, many: str) -> str:
    if not counts:
        return ""
    names = in_order(counts)
    shown = names if len(names) <= 4 else names[:2]
    listed = ", ".join(f"{name} {counts[name]:,}" for name in shown) + ("" if shown == names else ", ...")
    return f"{len(names):,} {one if len(names) == 1 else many} ({listed})"
