"""`ssltk pack`: an image folder or a label table to shuffled shards."""

import io
import json
import os
import random
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

from PIL import Image
from webdataset import TarWriter

from ssltk import console, files
from ssltk.data import decoding
from ssltk.data.folders import suffix_of
from ssltk.data.manifest import write_manifest
from ssltk.data.opening import open_source
from ssltk.data.records import Census, Record
from ssltk.data.shards import Shard
from ssltk.data.skipping import Skipped, readable
from ssltk.data.sources import Files
from ssltk.errors import UserError
from ssltk.hardware import cores_per_process
from ssltk.recipe import settings

SHARD_BYTES = 500 << 20
Encoded = tuple[str, bytes]


def pack(
    images: str,
    folder: Path,
    layout: str = "auto",
    max_side: int | None = None,
    shard_images: int = 10_000,
    max_skipped: float = 0.1,
    seed: int = 0,
    data: settings.Data | None = None,
) -> Census:
    """Every image is decoded once, so that what is packed can be read. The folder appears only when it is whole."""
    folder = Path(os.path.realpath(folder))
    _refuse_used(folder)
    source = open_source(images, layout)
    console.say("found", str(source))
    if not all(isinstance(part, Files) for part in source.parts):
        raise UserError(f"{source.name} is in shards already, which ssltk reads as they are.")
    records = list(source.records())
    random.Random(seed).shuffle(records)
    skipped = Skipped(max_skipped)
    shards: list[Shard] = []
    classes = {name: index for index, name in enumerate(source.classes)}
    with files.replacing(folder) as draft, console.progress("packing", len(records)) as advance:
        draft.mkdir()
        encoded = enumerate(readable(records, partial(_encode, max_side=max_side), skipped, cores_per_process()))
        for first in encoded:
            file = draft / f"shard-{len(shards):05d}.tar"
            shards.append(_write_shard(file, chain([first], encoded), classes, shard_images, advance))
        write_manifest(draft, shards)
        if skipped.reasons:
            files.write_text(draft / "skipped.jsonl", skipped.as_lines())
        _refuse_used(folder)
    census = sum((shard.census for shard in shards if shard.census), Census())
    if skipped.reasons:
        console.say("skipped", f"{skipped.summary()} (all are in skipped.jsonl)")
    console.say("packed", f"{folder}: {census}, in {len(shards)} shard{'s' * (len(shards) > 1)}")
    return census


def _refuse_used(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(
            f"{folder} exists and is not empty. pack never overwrites: choose another folder, or delete it."
        )


def _write_shard(
    file: Path,
    images: Iterator[tuple[int, tuple[Record, Encoded]]],
    classes: dict[str, int],
    limit: int,
    advance: Callable[[int], None],
) -> Shard:
    census = Census()
    with file.open("wb") as stream, TarWriter(stream, encoder=False, mtime=0, format="USTAR_FORMAT") as writer:
        for index, (record, (suffix, content)) in images:
            facts = {"path": record.key, "label": record.label, "labels": record.labels, "domain": record.domain}
            facts["difficult"] = record.difficult or None
            notes = json.dumps({name: value for name, value in facts.items() if value is not None}).encode()
            label = {"cls": str(classes[record.label]).encode()} if record.label in classes else {}
            writer.write({"__key__": f"{index:09d}", suffix: content, "json": notes, **label})
            census.add(record)
            advance(1)
            if census.count >= limit or stream.tell() >= SHARD_BYTES:
                break
    return Shard(str(file), census, file.stat().st_size)


def _encode(record: Record, max_side: int | None) -> Encoded:
    image = decoding.decode(record.content, max_side or 1)
    if max_side and max(decoding.size_of(record.content) or image.size) > max_side:
        image.thumbnail((max_side, max_side), Image.Resampling.BICUBIC)
        buffer = io.BytesIO()
        image.save(buffer, "JPEG", quality=95)
        return "jpg", buffer.getvalue()
    suffix = suffix_of(record.key)
    content = record.content if isinstance(record.content, bytes) else record.content.read_bytes()
    return suffix if suffix in decoding.SUFFIXES else decoding.format_of(content), content
