"""The features of several encoders for the same images, each encoder at its own size."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ssltk.contracts.encoder import Encoder
from ssltk.data.bands import Bands
from ssltk.data.records import Record
from ssltk.data.sources import Source
from ssltk.data.unreadable import Skipped
from ssltk.encoders.framing import Framed, frame
from ssltk.errors import UserError
from ssltk.evaluation import alignment
from ssltk.evaluation.extraction import Tap, as_digests, extract
from ssltk.evaluation.measurement import Vectors
from ssltk.evaluation.splits import Splits


@dataclass(frozen=True)
class Candidate:
    """An encoder to score, and how it takes its images."""

    encoder: Encoder
    size: int
    bands: Bands
    taps: tuple[Tap, ...] = (Tap(),)

    def frame(self, records: Iterable[Record], skipped: Skipped) -> Iterator[Framed]:
        return frame(records, self.encoder, self.size, self.bands, skipped)

    @property
    def reading(self) -> tuple[object, ...]:
        """Candidates that agree in this share one pass over the images."""
        encoder = self.encoder
        return self.size, self.bands, self.taps, encoder.crop_pct, encoder.crop_mode, encoder.interpolation


@dataclass
class SetFeatures:
    records: list[Record]
    digests: np.ndarray
    """Of the pixels as the first candidate takes them."""
    file_digests: np.ndarray
    """Empty unless they were asked for."""
    thumbnails: dict[int, Tensor]
    vectors: dict[tuple[str, Tap], Tensor] = field(default_factory=dict)
    """By candidate and tap: [images, 1 + copies, dim]."""

    @property
    def domains(self) -> list[str | None]:
        return [record.domain for record in self.records]

    def among(self, digests: np.ndarray) -> np.ndarray:
        """A mask of the images whose pixels or file have one of the digests."""
        found = np.isin(self.digests, digests)
        return found | np.isin(self.file_digests, digests) if len(self.file_digests) else found


class Images:
    """The fitting set and perhaps `val`, with their features. `trained` are the digests of those not to be scored."""

    def __init__(self, sets: Sequence[SetFeatures], trained: np.ndarray, align: bool) -> None:
        self.sets, self.align = sets, align
        self.splits = Splits(
            [record for part in sets for record in part.records],
            np.concatenate([part.digests for part in sets]),
            np.concatenate([part.among(trained) for part in sets]),
            len(sets[0].records),
        )
        self._aligned: dict[tuple[str, Tap], list[Tensor]] = {}

    def vectors(self, name: str, tap: Tap, raw: bool = False) -> Vectors:
        sets = [part.vectors[name, tap] for part in self.sets]
        if raw or not self.align:
            return Vectors(self.splits, sets)
        if (name, tap) not in self._aligned:
            means = self.domain_means(name, tap)
            pairs = zip(sets, self.sets, strict=True)
            self._aligned[name, tap] = [alignment.aligned(vectors, part.domains, means) for vectors, part in pairs]
        return Vectors(self.splits, self._aligned[name, tap])

    def domain_means(self, name: str, tap: Tap) -> dict[str, list[float]]:
        return alignment.domain_means(self.sets[0].vectors[name, tap][:, 0], self.sets[0].domains)


def read_set(
    candidates: Mapping[str, Candidate],
    source: Source,
    limit: int,
    skipped: Skipped,
    *,
    copies: int = 0,
    thumbnails: int = 0,
    file_digests: bool = False,
) -> SetFeatures:
    """The first candidate settles which images there are. `file_digests` costs a second read of each file."""
    groups: dict[tuple[object, ...], list[str]] = defaultdict(list)
    for name, candidate in candidates.items():
        groups[candidate.reading].append(name)
    files: list[bytes] = []

    def hashing(images: Iterable[Framed]) -> Iterator[Framed]:
        for record, pixels in images:
            files.append(record.digest())
            yield record, pixels

    result = None
    for names in groups.values():
        first = candidates[names[0]]
        images = first.frame(source.sample(limit), skipped)
        found = extract(
            [candidates[name].encoder for name in names],
            hashing(images) if file_digests and not result else images,
            first.taps,
            total=min(source.count_images(), limit),
            copies=copies,
            thumbnails=0 if result else thumbnails,
            bands=first.bands,
        )
        if not result:
            result = SetFeatures(found.records, found.digests, as_digests(files), found.thumbnails)
        rows = _matching(result.records, found.records, names[0])
        result.vectors |= {(names[number], tap): vectors[rows] for (number, tap), vectors in found.vectors.items()}
    assert result
    return result


def _matching(wanted: Sequence[Record], found: Sequence[Record], name: str) -> Tensor | slice:
    rows = {record.key: row for row, record in enumerate(found)}
    if list(rows) == [record.key for record in wanted]:
        return slice(None)
    if missing := next((record for record in wanted if record.key not in rows), None):
        raise UserError(f"{missing.name} cannot be read for {name}, so the encoders would be scored on other images.")
    return torch.tensor([rows[record.key] for record in wanted])
