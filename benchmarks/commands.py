"""Every command's time, from the shell and from Python, on a small folder of images and a large one.

The encoder is the sample recipe's, which is so small that it hides none of the commands' own cost. The shell's time
includes starting Python, and Python's is that of a call in a process that has imported everything.
"""

import argparse
import contextlib
import io
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from measuring import SSLTK, run, table

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def commands(images: Path, work: Path) -> dict[str, list[object]]:
    """In this order: the later ones use the first's run, and those marked so use the features that came before."""
    model, query = work / "run", next(file for file in images.rglob("*") if file.suffix in (".jpg", ".png"))
    predict = ["predict", model, images, images, work / "labels.csv"]
    return {
        "train, 10 steps": ["train", "byol", f"data.train={images}", "train.steps=10", f"output={model}"],
        "eval": ["eval", model],
        "embed": ["embed", model, images, work / "features.npz"],
        "neighbours, cached": ["neighbours", model, images, query, "--sheet", work / "sheet.png"],
        "predict, cached": predict,
        "export": ["export", model, work / "model.onnx"],
        "pack": ["pack", images, work / "shards"],
        "compare": ["compare", model, "--page", work / "comparison.html"],
        "plugins": ["plugins"],
    }


def in_python(words: list[object]) -> float:
    from ssltk.cli import main

    started = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        try:
            main([str(word) for word in words])
        except SystemExit as stop:
            if stop.code:
                raise
    return time.perf_counter() - started


def measure(images: Path, shell: bool) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as work:
        os.environ["SSLTK_CACHE"] = os.path.join(work, "cache")
        cells = {}
        for name, words in commands(images, Path(work)).items():
            cost = run([*SSLTK, *words]) if shell else None
            cells[name] = f"{cost.seconds:.1f} ({cost.peak_bytes / 1e9:.2f})" if cost else f"{in_python(words):.2f}"
    return cells


def few_of(images: Path, folder: Path, count: int = 100) -> Path:
    files = sorted(file for file in images.rglob("*") if file.is_file())
    for file in files[:: max(len(files) // count, 1)][:count]:
        (copy := folder / file.relative_to(images)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a large folder of labelled images. The small one is 100 of them")
    parser.add_argument("--sizes", nargs="+", choices=["small", "large"], default=["small", "large"])
    parser.add_argument("--ways", nargs="+", choices=["shell", "python"], default=["shell", "python"])
    arguments = parser.parse_args()
    columns = {}
    with tempfile.TemporaryDirectory() as scratch:
        folders = {"small": few_of(arguments.images, Path(scratch)), "large": arguments.images.resolve()}
        if "python" in arguments.ways:
            measure(folders["small"], shell=False)  # Imports everything.
        for way in arguments.ways:
            for size in arguments.sizes:
                count = sum(file.is_file() for file in folders[size].rglob("*"))
                columns[f"{way}, {count:,} images"] = measure(folders[size], way == "shell")
    rows = [[name, *(cells[name] for cells in columns.values())] for name in next(iter(columns.values()))]
    print(table(["seconds (peak GB)", *columns], rows))
    print(f"`import torch` alone takes {run([sys.executable, '-c', 'import torch']).seconds:.1f} s")


if __name__ == "__main__":
    main()
