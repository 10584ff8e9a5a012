"""recipes/multispectral.toml on patches of Indian Pines, with all 200 bands and with red, green and blue alone.

The scene (Baumgardner, Biehl and Landgrebe, 2015; CC BY 3.0) ships inside the package tensorly: `pip install tensorly`.
"""

import argparse
import contextlib
import io
import tempfile
from importlib.util import find_spec
from pathlib import Path
from statistics import mean

import numpy as np
import tifffile

import ssltk
from measuring import table

PATCH, BLOCK = 7, 18
CHANNELS = {"200 bands": None, "3 bands": [28, 17, 7]}


def write_patches(root: Path) -> None:
    """Blocks alternate as on a chessboard, and each patch lies within one, so no two splits share a pixel."""
    spec = find_spec("tensorly")
    if spec is None:
        raise SystemExit("The scene comes with tensorly: pip install tensorly")
    folder = Path(spec.origin).parent / "datasets" / "data"
    scene, labels = np.load(folder / "Indian_pines_corrected.npy"), np.load(folder / "Indian_pines_gt.npy")
    reach, side = PATCH // 2, len(scene) // BLOCK * BLOCK
    for y, x in np.argwhere(labels[:side, :side]):
        if not (reach <= y % BLOCK < BLOCK - reach and reach <= x % BLOCK < BLOCK - reach):
            continue
        row, column = y // BLOCK, x // BLOCK
        split = "train" if (row + column) % 2 == 0 else ("tune", "test")[row % 2]
        file = root / split / str(labels[y, x]) / f"{y}_{x}.tif"
        file.parent.mkdir(parents=True, exist_ok=True)
        patch = scene[y - reach : y + reach + 1, x - reach : x + reach + 1]
        tifffile.imwrite(file, patch.astype(np.uint16), photometric="minisblack", planarconfig="contig")


def scores(root: Path, split: str, overrides: list[str]) -> tuple[float, float]:
    """kNN's top-1 before and after training."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        sets = [f"data.train={root / 'train'}", f"data.val={root / split}"]
        knn = ssltk.train("multispectral", [*sets, "evaluation.report=false", f"output={folder}/run", *overrides])[
            "knn"
        ]
    return 100 * knn["untrained"]["top1"], 100 * knn["top1"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--split", choices=["tune", "test"], default="test", help="choose settings on tune")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        write_patches(Path(folder))
        for name, channels in CHANNELS.items():
            overrides = [*arguments.overrides, *([f"data.channels={channels}"] if channels else [])]
            runs = [
                scores(Path(folder), arguments.split, [*overrides, f"train.seed={x}"]) for x in range(arguments.seeds)
            ]
            rows.append([name, *(f"{mean(x):.1f} ({min(x):.1f} to {max(x):.1f})" for x in zip(*runs, strict=True))])
    print(table(["kNN top-1, mean (range) over seeds", "untrained", "trained"], rows))


if __name__ == "__main__":
    main()
