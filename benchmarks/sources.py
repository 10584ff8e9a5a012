"""How fast each kind of source is read, and how its time and memory grow with ten times the images.

    python benchmarks/sources.py [KIND ...] [--images 1000]

Each figure is one pass of a stream, with decoding, in a process of its own. Time is CPU time, and includes opening.
"""

import argparse
import io
import json
import multiprocessing
import resource
import tarfile
import tempfile
import time
import zipfile
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from ssltk.data.feeds import open_feed
from ssltk.data.sources import open_source
from ssltk.data.unreadable import Skipped
from ssltk.recipe import settings

SIDE, BATCH = 64, 50
PLACES = {
    "shards": "shard.tar",
    "parquet": "set.parquet",
    "zip": "set.zip",
    "tar": "set.tar",
    "tgz": "set.tgz",
    "npy": "images.npy",
    "npz": "set.npz",
    "table": "train.csv",
    "metadata": "train_images",
}


def write(kind, folder, count):
    coarse = np.random.default_rng(0).integers(0, 256, (count, 8, 8, 3), dtype=np.uint8)
    pixels = np.stack([Image.fromarray(image).resize((SIDE, SIDE), Image.Resampling.BICUBIC) for image in coarse])
    labels, place = [index % 10 for index in range(count)], folder / PLACES[kind]
    if kind == "npy":
        np.save(folder / "labels.npy", labels)
        return np.save(place, pixels)
    if kind == "npz":
        return np.savez_compressed(place, images=pixels, labels=labels)
    files = [encoded(image) for image in pixels]
    if kind == "parquet":
        import pyarrow.parquet

        images = [{"bytes": file, "path": f"{index}.jpg"} for index, file in enumerate(files)]
        return pyarrow.parquet.write_table(pyarrow.table({"image": images, "label": labels}), place, row_group_size=100)
    if kind in ("table", "metadata"):
        (folder / "train_images").mkdir()
        for index, file in enumerate(files):
            (folder / f"train_images/{index}.jpg").write_bytes(file)
        table, suffix = (place, "") if kind == "table" else (place / "metadata.csv", ".jpg")
        return table.write_text("file_name,label\n" + "".join(f"{n}{suffix},{x}\n" for n, x in enumerate(labels)))
    members = {}
    for index, (file, label) in enumerate(zip(files, labels, strict=True)):
        if kind == "shards":
            members |= {f"{index}.jpg": file, f"{index}.cls": str(label).encode()}
        else:
            members[f"{label}/{index}.jpg"] = file
    return write_archive(place, members)


def encoded(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=90)
    return file.getvalue()


def write_archive(place, members):
    if place.suffix == ".zip":
        with zipfile.ZipFile(place, "w") as archive:
            for name, content in members.items():
                archive.writestr(name, content)
        return
    with tarfile.open(place, "w:gz" if place.suffix == ".tgz" else "w") as archive:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))


def one_pass(place, count):
    """Seconds, and the peak of resident megabytes."""
    import pyarrow.parquet  # noqa: F401 - an import is no part of a stream's speed

    started = time.process_time()
    data, train = settings.Data(cache=False, workers=0, shuffle=500), settings.Train(steps=1)
    feed = open_feed(open_source(str(place)), data, train, SIDE, torch.device("cpu"), Skipped())
    for _ in islice(feed.batches(BATCH, 0), count // BATCH):
        pass
    return time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def measure(kind, count):
    with tempfile.TemporaryDirectory() as folder:
        in_new_process(write, kind, Path(folder), count)
        return in_new_process(one_pass, Path(folder, PLACES[kind]), count)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", default=list(PLACES))
    parser.add_argument("--images", type=int, default=1000)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for kind in options.kinds:
        (seconds, megabytes), (more_seconds, more_megabytes) = (measure(kind, options.images * n) for n in (1, 10))
        figures = {
            "images_per_second": round(10 * options.images / more_seconds),
            "time_ratio": round(more_seconds / seconds, 1),
            "memory_ratio": round(more_megabytes / megabytes, 3),
            "megabytes": round(more_megabytes),
        }
        print(f"{kind:<9}", json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
