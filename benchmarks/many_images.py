"""`select` and `predict` on a folder of 100,000 images whose features are in the cache, each in a process of its own.

The images are tiny, and a made-up model gives them 384 features, as DINOv2-small does. Start-up and writing count.
"""

import argparse
import csv
import os
import resource
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import ssltk
from measuring import run, table

CLASSES, SIDE = 20, 8


def step(name: str, scratch: Path) -> None:
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * SIDE**2, 384), torch.nn.Tanh())
    images, labels, options = scratch / "images", scratch / "table.csv", {"overrides": {"views.size": SIDE}}
    if name == "embed":
        ssltk.embed(model, images, overrides={"views.size": SIDE, "train.precision": "auto"})
    elif name == "select":
        ssltk.select(model, images, labels, 100, **options)
    else:
        ssltk.predict(model, labels, images, scratch / "labels.csv", **options)


def write_images(folder: Path, count: int) -> None:
    folder.mkdir()
    random = np.random.default_rng(0)
    looks = random.normal(128, 15, (CLASSES, SIDE, SIDE, 3))
    for index in range(count):
        pixels = random.normal(looks[index % CLASSES], 35).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"{index}.bmp")


def fill_in(file: Path) -> None:
    with file.open(newline="") as stream:
        rows = [row | {"label": int(Path(row["key"]).stem) % CLASSES} for row in csv.DictReader(stream)]
    with file.open("w", newline="") as stream:
        csv.writer(stream).writerows([rows[0], *(row.values() for row in rows)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--step", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.step:
        return step(arguments.step[0], Path(arguments.step[1]))
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SSLTK_CACHE"] = f"{scratch}/cache"
        write_images(Path(scratch, "images"), arguments.count)
        for name, title in (
            ("embed", "filling the cache"),
            ("select",) * 2,
            ("select", "select again"),
            ("predict",) * 2,
        ):
            before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            cost = run([sys.executable, __file__, "--step", name, scratch])
            used = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
            rows.append([title, f"{cost.seconds:.0f}", f"{used:.0f}", f"{cost.peak_bytes / 1e9:.2f}"])
            if name == "select":
                fill_in(Path(scratch, "table.csv"))
    return print(table([f"{arguments.count:,} images", "seconds", "processor seconds", "peak GB"], rows))


if __name__ == "__main__":
    main()
