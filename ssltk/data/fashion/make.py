"""Make the bundled sample from Fashion-MNIST's four IDX files: python make.py FOLDER_OF_IDX_FILES

Debian's package dataset-fashion-mnist puts them in /usr/share/datasets/fashion-mnist.
"""

import gzip
import io
import sys
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image
from webdataset import TarWriter

from ssltk.data.records import Counts
from ssltk.data.sources.manifest import write_manifest
from ssltk.data.sources.shards import Shard

CLASSES = ("t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle-boot")
SPLITS = {"train": ("train", 1000), "val": ("t10k", 300)}
SHARD_IMAGES = 2500


def read_idx(file: Path, header: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8, offset=header)


def write_shard(file: Path, rows: np.ndarray, images: np.ndarray, labels: np.ndarray) -> Shard:
    archive = io.BytesIO()
    with TarWriter(archive, encoder=False, mtime=0, format="USTAR_FORMAT") as writer:
        for row in rows:
            png = io.BytesIO()
            Image.fromarray(images[row]).save(png, "PNG", compress_level=0)  # gzip does better over the whole shard.
            notes = f'{{"label": "{CLASSES[labels[row]]}"}}'.encode()
            writer.write({"__key__": f"{row:05d}", "png": png.getvalue(), "json": notes})
    file.write_bytes(gzip.compress(archive.getvalue(), mtime=0))
    counts = Counts(len(rows), Counter(CLASSES[label] for label in labels[rows]), labelled=len(rows))
    return Shard(location=str(file), length=len(rows), stored=counts, size=file.stat().st_size)


def main(originals: Path) -> None:
    """The first images of each class, in their original order. A key is the image's index in its original split."""
    for split, (prefix, per_class) in SPLITS.items():
        images = read_idx(originals / f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
        labels = read_idx(originals / f"{prefix}-labels-idx1-ubyte.gz", 8)
        rows = np.sort(np.concatenate([np.flatnonzero(labels == label)[:per_class] for label in range(len(CLASSES))]))
        folder = Path(__file__).parent / split
        folder.mkdir(exist_ok=True)
        parts = np.array_split(rows, max(len(rows) // SHARD_IMAGES, 1))
        shards = [write_shard(folder / f"shard-{n}.tar.gz", part, images, labels) for n, part in enumerate(parts)]
        write_manifest(folder, shards)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
