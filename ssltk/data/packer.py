"""`ssltk pack`: any source to shuffled shards."""

import json
import os
import random
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import IO

import numpy as np
from webdataset import TarWriter

from ssltk import console, files
from ssltk.data.compression import Encoded, encode, encode_mask
from ssltk.data.records import Content, Counts, Record
from ssltk.data.sources import Source, open_source
from ssltk.data.sources.manifest import write_manifest
from ssltk.data.sources.shards import Shard
from ssltk.data.unreadable import Skipped, readable
from ssltk.errors import UserError
from ssltk.hardware.cores import cores_per_process
from ssltk.recipe import settings

SHARD_BYTES = 500 << 20
_Waiting = Path | tuple[int, int | None] | None
"""A file, or where bytes or an array start in the temporary file, with the length of bytes."""


def pack(
    images: str,
    folder: Path,
    layout: str = "auto",
    max_side: int | None = None,
    shard_images: int = 10_000,
    max_skipped: float = 0.1,
    seed: int = 0,
    data: settings.Data | None = None,
) -> Counts:
    """Every image is decoded once, so that what is packed can be read. The folder appears only when it is whole."""
    folder = Path(os.path.realpath(folder))
    _refuse_used(folder)
    source = open_source(images, layout, data)
    console.say("found", str(source))
    if not max_side and all(part.shuffled for part in source.parts):
        raise UserError(f"{source.name} is packed already, and ssltk reads it as it is.")
    skipped = Skipped(max_skipped)
    shards: list[Shard] = []
    with files.replacing(folder, ours=_is_empty_folder) as draft, console.progress("packing", source.length) as advance:
        draft.mkdir()
        records = _with_numbered_groups(_shuffled(source.records(), seed, draft), source)
        encoded = enumerate(readable(records, partial(encode, max_side=max_side), skipped, cores_per_process()))
        for first in encoded:
            classes = {name: index for index, name in enumerate(source.classes)}  # The shuffle has counted them.
            file = draft / f"shard-{len(shards):05d}.tar"
            shards.append(_write_shard(file, chain([first], encoded), classes, shard_images, advance))
        write_manifest(draft, shards)
        if skipped.reasons:
            files.write_text(draft / "skipped.jsonl", skipped.as_lines())
    counts = Counts.total(shard.stored for shard in shards if shard.stored)
    if skipped.reasons:
        console.say("skipped", f"{skipped.summary()} (all are in skipped.jsonl)")
    console.say("packed", f"{folder}: {counts}, in {len(shards)} shard{'s' * (len(shards) > 1)}")
    return counts


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


def _refuse_used(folder: Path) -> None:
    if os.path.lexists(folder) and not _is_empty_folder(folder):
        raise UserError(
            f"{folder} exists and is not empty. pack never overwrites: choose another folder, or delete it."
        )


def _shuffled(records: Iterable[Record], seed: int, folder: Path) -> Iterator[Record]:
    """Images that are no files of their own wait in a temporary file, so that memory holds only their names."""
    with tempfile.TemporaryFile(dir=folder) as waiting:
        entries = []
        for record in records:
            content, mask = _set_aside(record.content, waiting), _set_aside(record.mask, waiting)
            entries.append((replace(record, content=b"", mask=None), content, mask))
        random.Random(seed).shuffle(entries)
        for record, content, mask in entries:
            image = _taken_up(content, waiting)
            assert image is not None
            yield replace(record, content=image, mask=_taken_up(mask, waiting))


def _set_aside(content: Content | None, waiting: IO[bytes]) -> _Waiting:
    if content is None or isinstance(content, Path):
        return content
    start = waiting.tell()
    if isinstance(content, bytes):
        return start, waiting.write(content)
    np.save(waiting, content, allow_pickle=False)
    return start, None


def _taken_up(place: _Waiting, waiting: IO[bytes]) -> Content | None:
    if not isinstance(place, tuple):
        return place
    start, length = place
    waiting.seek(start)
    return np.load(waiting) if length is None else waiting.read(length)


def _with_numbered_groups(records: Iterable[Record], source: Source) -> Iterator[Record]:
    """Numbered as they turn up, so that no ID can be worked out. The set's mark keeps two packs' numbers apart."""
    numbers: dict[str, int] = {}
    mark = cache(source.fingerprint)
    for record in records:
        group = record.group and f"{mark()[:8]}-{numbers.setdefault(record.group, len(numbers))}"
        yield replace(record, group=group) if group else record


def _write_shard(
    file: Path,
    images: Iterator[tuple[int, tuple[Record, Encoded]]],
    classes: dict[str, int],
    limit: int,
    advance: Callable[[int], None],
) -> Shard:
    counts = Counts()
    with file.open("wb") as stream, TarWriter(stream, encoder=False, mtime=0, format="USTAR_FORMAT") as writer:
        for index, (record, (suffix, content)) in images:
            facts = {
                "path": record.path or record.key,
                "label": record.label,
                "labels": record.labels,
                "domain": record.domain,
                "difficult": record.difficult or None,
                "group": record.group,
                "value": record.value,
            }
            notes = json.dumps({name: value for name, value in facts.items() if value is not None}).encode()
            label = {"cls": str(classes[record.label]).encode()} if record.label in classes else {}
            if mask := encode_mask(record, content):
                label[f"mask.{mask[0]}"] = mask[1]
            writer.write({"__key__": f"{index:09d}", suffix: content, "json": notes, **label})
            counts.add(record)
            advance(1)
            if counts.images >= limit or stream.tell() >= SHARD_BYTES:
                break
    return Shard(location=str(file), length=counts.images, stored=counts, size=file.stat().st_size)
