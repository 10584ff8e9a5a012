"""The images that are measured on, in each form that a contestant reads. Making them is on nobody's clock."""

import io
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image
from webdataset import TarWriter

from ssltk import files
from ssltk.data.canvas import collate, stretch
from ssltk.data.decoder import decode, format_of
from ssltk.data.records import Record
from ssltk.data.sources import open_source

STAND_IN = "sample:fashion/train"
JPEG_SHARDS, JPEGS_IN_A_SHARD = 16, 128


@dataclass(frozen=True)
class Labelled:
    name: str
    train: str
    test: str


@dataclass
class Inputs:
    """Without `cifar10` or `photos`, speeds are measured on stand-ins made from the bundled sample."""

    folder: Path
    cifar10: Path | None = None
    pacs: Path | None = None
    photos: Path | None = None
    stood_in_for: set[str] = field(default_factory=set)

    @property
    def labelled(self) -> list[Labelled]:
        sets = [Labelled("CIFAR-10", self.small, f"{self.cifar10}/test-*.tar")] if self.cifar10 else []
        sets += [Labelled("PACS", f"{self.pacs}/train", f"{self.pacs}/val")] if self.pacs else []
        return sets or [Labelled("the bundled sample", STAND_IN, "sample:fashion/val")]

    @cached_property
    def small(self) -> str:
        """Shards of 32 px PNGs."""
        if self.cifar10:
            return f"{self.cifar10}/train-*.tar"
        self.stood_in_for.add("CIFAR-10")
        images = (_encoded(record, (32, 32), "png") for record in open_source(STAND_IN).records())
        return self._shards("small", "png", images, 10, 1000)

    @cached_property
    def large(self) -> str:
        """Shards of full-size JPEGs, repeated as often as it takes to fill them."""
        if self.photos:
            images = [x.content.read_bytes() for x in islice(open_source(str(self.photos), "flat").records(), 2048)]
        else:
            self.stood_in_for.add("photographs")
            images = [_encoded(record, (500, 375), "jpeg") for record in islice(open_source(STAND_IN).records(), 100)]
        return self._shards(f"large-{digest(self.photos)}", "jpg", cycle(images), JPEG_SHARDS, JPEGS_IN_A_SHARD)

    def arrays(self, images: str) -> str:
        """Decoded, and reduced as far as ssltk's canvas for 32 px views would be."""
        file = self.folder / f"{digest(images)}.npy"
        if not file.exists():
            source = open_source(images)
            side = min(source.longest_side(), 48)
            batch = collate(((record, stretch(record, side)) for record in source.records()), side, source)
            with files.replacing(file) as draft, draft.open("wb") as stream:
                np.save(stream, batch.pixels.permute(0, 2, 3, 1).numpy())
        return str(file)

    def image_folder(self, images: str, count: int) -> Path:
        """CLASS/image files, repeated if there are too few."""
        folder = self.folder / f"{digest(images)}-{count}"
        if not folder.exists():
            with files.replacing(folder) as draft:
                for index, record in enumerate(islice(cycle(open_source(images).records()), count)):
                    file = draft / str(record.label or index % 2) / f"{index}.{format_of(record.content)}"
                    file.parent.mkdir(parents=True, exist_ok=True)
                    file.write_bytes(record.content)
        return folder

    def _shards(self, name: str, suffix: str, images: Iterable[bytes], shards: int, each: int) -> str:
        folder, numbered = self.folder / name, enumerate(images)
        if not folder.exists():
            with files.replacing(folder) as draft:
                draft.mkdir()
                for shard in range(shards):
                    with (draft / f"{shard}.tar").open("wb") as stream, TarWriter(stream, format="USTAR_FORMAT") as tar:
                        for index, content in islice(numbered, each):
                            tar.write({"__key__": str(index), suffix: content})
        return f"{folder}/*.tar"


def digest(*settings: object) -> str:
    """Part of a name, so that nothing kept from an earlier call is taken for what other settings would make."""
    return f"{zlib.crc32(ascii(tuple(map(str, settings))).encode()):08x}"


def _encoded(record: Record, size: tuple[int, int], kind: str) -> bytes:
    buffer = io.BytesIO()
    decode(record.content).resize(size, Image.Resampling.BICUBIC).save(buffer, kind)
    return buffer.getvalue()
