"""Each image's features, computed once: they are cached by the image's content and by what the model computes."""

import hashlib
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ssltk import console
from ssltk.commands.cache import Cache
from ssltk.commands.opening import Model
from ssltk.data.records import Record
from ssltk.data.sources import Source
from ssltk.data.unreadable import Skipped
from ssltk.encoders.framing import Framed, frame
from ssltk.evaluation.extraction import Tap, extract, without_content

LOOKED_UP_AT_ONCE, STORED_AT_ONCE, SECONDS_BETWEEN_STORES = 32, 16_384, 60
LARGE_FILE_BYTES, SETTLED_SECONDS = 1 << 16, 3


@dataclass
class Embedded:
    records: list[Record] = field(default_factory=list)
    """Without the bytes or pixels that they held."""
    digests: list[bytes] = field(default_factory=list)
    """Of each image's content."""
    vectors: Tensor = field(default_factory=lambda: torch.empty(0, 0))
    """[images, dim], float32."""
    reused: int = 0

    @property
    def keys(self) -> list[str]:
        return [record.key for record in self.records]

    @property
    def domains(self) -> list[str | None]:
        return [record.domain for record in self.records]


class Embedder:
    """Use it in a `with` block, which closes the cache."""

    def __init__(self, model: Model, layer: str = "features") -> None:
        model.context.layer_shape(layer)
        self.model, self.tap = model, Tap(layer)
        self.identity, self.dim = _identify(model, self.tap)
        self.cache = Cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.cache.close()

    def embed_source(self, source: Source, label: str = "source", *, labelled_only: bool = False) -> Embedded:
        """Say what the source holds, and what could not be read."""
        # Labels are not looked for in a source that is only embedded, so their absence is no news.
        console.say(label, str(source) if labelled_only else str(source).replace(", no labels", "", 1))
        records: Iterable[Record] = source.records()
        total = source.length
        if labelled_only:
            records = (record for record in records if record.classes)
            total = source.count().labelled if source.counted else None
        skipped = Skipped(self.model.recipe.data.max_skipped)
        found = self.embed(records, total, skipped)
        for name, reason in skipped.reasons.items():
            console.say("skipped", f"{name} ({reason})")
        if found.reused:
            console.say("features", f"{found.reused:,} reused, {len(found.records) - found.reused:,} computed")
        return found

    def embed(self, records: Iterable[Record], total: int | None, skipped: Skipped) -> Embedded:
        found, table, unreadable = Embedded(), bytearray(), Skipped(max_share=None)
        waiting: dict[str, int] = {}
        width = 4 * self.dim

        def uncached() -> Iterator[Record]:
            for record, digest, vector in self._looked_up(iter(records)):
                found.records.append(without_content(record))
                found.digests.append(digest)
                advance(1)
                if isinstance(vector, bytes) and len(vector) == width:
                    table.extend(vector)
                    found.reused += 1
                else:
                    table.extend(bytes(width))
                    waiting[record.key] = len(found.records) - 1
                    yield record

        model = self.model
        with console.progress("features", total) as advance:
            framed = frame(uncached(), model.encoder, model.context.size, model.bands, unreadable)
            while (part := extract([model.encoder], _until_next_store(framed), [self.tap], quiet=True)).records:
                entries = {}
                for record, vector in zip(part.records, part.plain(self.tap).numpy(), strict=True):
                    row, content = waiting.pop(record.key), vector.tobytes()
                    table[row * width : (row + 1) * width] = entries[self.identity + found.digests[row]] = content
                self.cache.put(entries)

        failures = [found.records[row].name for row in waiting.values()]
        skipped.note(len(found.records), [(name, unreadable.reasons.get(name, "unreadable")) for name in failures])
        skipped.check()
        found.vectors = torch.from_numpy(np.frombuffer(table, np.float32).reshape(-1, self.dim))
        return _without(found, set(waiting.values())) if waiting else found

    def _looked_up(self, records: Iterator[Record]) -> Iterator[tuple[Record, bytes, bytes | None]]:
        """Each record with its digest and its cached vector. A large file that has not been touched is not read."""
        learned: dict[bytes, bytes] = {}
        while some := list(islice(records, LOOKED_UP_AT_ONCE)):
            stamps = [_stamp(record) for record in some]
            known = self.cache.get([stamp for stamp in stamps if stamp]) if any(stamps) else {}
            digests = [known.get(stamp) or record.digest() for record, stamp in zip(some, stamps, strict=True)]
            learned |= {stamp: x for stamp, x in zip(stamps, digests, strict=True) if stamp and stamp not in known}
            vectors = self.cache.get([self.identity + digest for digest in digests])
            for record, digest in zip(some, digests, strict=True):
                yield record, digest, vectors.get(self.identity + digest)
        self.cache.put(learned)


def _until_next_store(framed: Iterator[Framed]) -> Iterator[Framed]:
    """An interrupted command loses at most a minute of its work."""
    deadline = time.monotonic() + SECONDS_BETWEEN_STORES
    for image in islice(framed, STORED_AT_ONCE):
        yield image
        if time.monotonic() > deadline:
            return


def _stamp(record: Record) -> bytes:
    """What changes whenever a file is written, as in git's index. Empty where reading the file is safer or quicker."""
    if not isinstance(record.content, Path):
        return b""
    try:
        status = record.content.stat()
    except OSError:
        return b""
    # A file that was written a moment ago may be written again within the same tick of the file system's clock.
    if status.st_size < LARGE_FILE_BYTES or time.time() - max(status.st_mtime, status.st_ctime) < SETTLED_SECONDS:
        return b""
    facts = str(record.content.absolute()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return hashlib.sha256(ascii(facts).encode()).digest()[:20]


@torch.no_grad()
def _identify(model: Model, tap: Tap) -> tuple[bytes, int]:
    """A digest of the weights, of how images are read, and of the answer to one image, which shows a change of code."""
    encoder, size = model.encoder, model.context.size
    pixels = torch.rand(1, model.bands.count, size, size, generator=torch.Generator().manual_seed(0))
    answer = tap.vectors(encoder(pixels.to(model.device)))
    reading = size, encoder.crop_pct, encoder.crop_mode, encoder.interpolation, model.bands.as_json()
    digest = hashlib.sha256(ascii((version("ssltk"), tap, reading)).encode())
    for tensor in (answer, *encoder.parameters(), *encoder.buffers()):
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.digest()[:12], answer.shape[1]


def _without(found: Embedded, rows: set[int]) -> Embedded:
    kept = [row for row in range(len(found.records)) if row not in rows]
    records, digests = [found.records[row] for row in kept], [found.digests[row] for row in kept]
    return Embedded(records, digests, found.vectors[kept], found.reused)
