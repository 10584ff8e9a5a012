"""Collections with known near-duplicates: ciFAIR's pairs in CIFAR-10, and altered copies of a folder's images."""

import csv
import io
import random
import tarfile
from collections.abc import Callable
from pathlib import Path

from PIL import Image, ImageEnhance, ImageOps

Pairs = dict[str, list[tuple[str, str]]]
"""By kind, the names of two files that show the same."""


def shrunk(image: Image.Image, draw: random.Random) -> Image.Image:
    share = draw.uniform(0.4, 0.7)
    return image.resize((round(share * image.width), round(share * image.height)), Image.Resampling.BICUBIC)


def shifted(image: Image.Image, draw: random.Random) -> Image.Image:
    """By 3 to 10% of each side, and brighter or darker."""
    x, y = (draw.choice([-1, 1]) * draw.uniform(0.03, 0.1) * side for side in image.size)
    image = image.crop((max(x, 0), max(y, 0), image.width + min(x, 0), image.height + min(y, 0)))
    return ImageEnhance.Brightness(image).enhance(draw.uniform(0.8, 1.2))


def mirrored(image: Image.Image, draw: random.Random) -> Image.Image:
    """And cropped to 80 to 100% of each side."""
    share = draw.uniform(0.8, 1)
    left, top = (draw.uniform(0, 1 - share) * side for side in image.size)
    return ImageOps.mirror(image.crop((left, top, left + share * image.width, top + share * image.height)))


ALTERATIONS: list[Callable[[Image.Image, random.Random], Image.Image]] = [shrunk, shifted, mirrored]


def altered_copies(source: Path, folder: Path, images: int, seed: int) -> Pairs:
    """Some of the source's images, and for a tenth of them each kind of copy, saved as a JPEG of quality 60 to 90."""
    draw, pairs = random.Random(seed), {alter.__name__: [] for alter in ALTERATIONS}
    files = sorted(source.rglob("*.jpg"))
    for number, file in enumerate(draw.sample(files, min(images, len(files)))):
        (folder / f"{number}.jpg").write_bytes(file.read_bytes())
        if number % 10 < len(ALTERATIONS):
            alter = ALTERATIONS[number % 10]
            alter(Image.open(file).convert("RGB"), draw).save(
                folder / f"{number}-copy.jpg", quality=draw.randint(60, 90)
            )
            pairs[alter.__name__].append((f"{number}.jpg", f"{number}-copy.jpg"))
    return pairs


def cifair(shards: Path, listed: Path, folder: Path, images: int, seed: int) -> Pairs:
    """The listed pairs of a test row and a training row, among as many other `images`."""
    rows = [(int(row["test"]), int(row["train"])) for row in csv.DictReader(io.StringIO(listed.read_text()))]
    wanted = {"test": {test for test, _ in rows}, "train": {train for _, train in rows}}
    wanted["train"] |= set(range(seed * images, (seed + 1) * images))
    for split, numbers in wanted.items():
        number = 0
        for shard in sorted(shards.glob(f"{split}-*.tar")):
            with tarfile.open(shard) as archive:
                for member in (member for member in archive if member.name.endswith(".png")):
                    if number in numbers:
                        (folder / f"{split}-{number}.png").write_bytes(archive.extractfile(member).read())
                    number += 1
    return {"ciFAIR": [(f"test-{test}.png", f"train-{train}.png") for test, train in rows]}
