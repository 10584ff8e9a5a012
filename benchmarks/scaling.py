"""Pack a set, and stream one pass of it through training; then the same with ten times as many images."""

import argparse
import io
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from measuring import SSLTK, run, table

# A very small model, so that the stream is most of the cost.
LIGHT = [
    *("views.size=8", "views.count=1", "views.augmentations=false", "head.name=supervised", "optimizer.name=adamw"),
    *("encoder.args={channels = [4, 4, 4, 4], stem_width = 4}", "train.batch_size=500", "train.epochs=1"),
    *("data.cache=false", "data.val=sample:fashion/val", "evaluation.max_images=1000", "evaluation.report=false"),
]


def write_images(folder: Path, count: int) -> None:
    pictures = []
    for pixels in np.random.default_rng(0).integers(0, 256, (100, 12, 12, 3), dtype=np.uint8):
        pictures.append(io.BytesIO())
        Image.fromarray(pixels).save(pictures[-1], "PNG")
    for label, picture in enumerate(pictures):
        (folder / str(label)).mkdir(parents=True)
        for index in range(count // len(pictures)):
            (folder / str(label) / f"{index}.png").write_bytes(picture.getvalue())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=50_000)
    small, costs = parser.parse_args().images, {}
    for count in (small, 10 * small):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            write_images(folder / "images", count)
            costs["pack", count] = run([*SSLTK, "pack", folder / "images", folder / "shards"])
            training = ["train", "byol", f"data.train={folder / 'shards'}", f"output={folder / 'run'}", *LIGHT]
            costs["stream", count] = run([*SSLTK, *training])
    rows = []
    for job in ("pack", "stream"):
        few, many = costs[job, small], costs[job, 10 * small]
        times = f"{few.seconds:.1f}", f"{many.seconds:.1f}", f"{many.seconds / few.seconds:.1f}"
        peaks = f"{few.peak_bytes / 1e6:.0f}", f"{many.peak_bytes / 1e6:.0f}", f"{many.peak_bytes / few.peak_bytes:.2f}"
        rows.append([job, *times, *peaks])
    sizes = f"{small:,}", f"{10 * small:,}"
    print(table(["job", *(f"seconds, {x}" for x in sizes), "ratio", *(f"peak MB, {x}" for x in sizes), "ratio"], rows))


if __name__ == "__main__":
    main()
