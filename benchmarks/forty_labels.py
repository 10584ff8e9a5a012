"""`adapt`, `select` and `predict` from 20 and 40 labels, on all the images of a set with train/ and val/ in it.

No label is seen but those that `select` asks for. The scores are on the other images, and on those of val/ alone.
"""

import argparse
import contextlib
import csv
import io
import tempfile
import time
from pathlib import Path

import numpy as np

import ssltk
from measuring import table


def class_of(key: str) -> str:
    return key.split("/")[-2]


def scores(model: str, folder: Path, count: int, scratch: Path, overrides: list[str]) -> list[float]:
    chosen = ssltk.select(model, folder, count=count, overrides=overrides)
    with (scratch / "table.csv").open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([("path", "label"), *((folder / key, class_of(key)) for key in chosen)])
    found = ssltk.predict(model, scratch / "table.csv", folder, overrides=overrides)
    right, others = found.labels == [class_of(key) for key in found.keys], ~np.isin(found.keys, chosen)
    return [100 * right[others].mean(), 100 * right[others & np.char.startswith(found.keys, "val/")].mean()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda name: Path(name).resolve())
    parser.add_argument("--model", default="vit_small_patch14_dinov2.lvd142m")
    parser.add_argument("--recipe", default="adapt")
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2], help="with none, the model stays frozen")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for every command")
    arguments = parser.parse_args()
    overrides, rows = ["data.layout=flat", *arguments.set], []
    for seed in arguments.seeds or [None]:
        with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
            began, model = time.monotonic(), arguments.model
            if seed is not None:
                images = [str(arguments.folder / split) for split in ("train", "val")]
                recipe = [f"data.train={images}", f"encoder.model={model}", f"train.seed={seed}"]
                ssltk.train(arguments.recipe, [*recipe, f"output={(model := f'{scratch}/run')}", *overrides])
            found = [x for count in (20, 40) for x in scores(model, arguments.folder, count, Path(scratch), overrides)]
            minutes = (time.monotonic() - began) / 60
        rows.append(
            ["frozen" if seed is None else f"{arguments.recipe}, seed {seed}", *(f"{x:.1f}" for x in [*found, minutes])]
        )
    print(table(["model", "from 20", "on val", "from 40", "on val", "minutes"], rows))


if __name__ == "__main__":
    main()
