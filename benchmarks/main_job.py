"""The main command over seeds: its time, its memory and its kNN score, beside kNN on raw pixels."""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import torch

from measuring import run, table
from ssltk import Context, Features
from ssltk.data.canvas import indices
from ssltk.data.decoder import decode
from ssltk.data.sources import open_source
from ssltk.evaluators.knn import Knn


def raw_pixels(split: str) -> Features:
    source = open_source(f"sample:fashion/{split}")
    records = list(source.records())
    pixels = torch.from_numpy(np.stack([np.asarray(decode(x.content))[..., 0].ravel() for x in records])).float()
    labels = indices((record.label for record in records), source.classes)
    return Features(pixels, labels, torch.full_like(labels, -1), source.classes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", default="byol_prelax")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments, rows = parser.parse_args(), []
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as folder:
            launch = ["accelerate", "launch", "-m", "ssltk.run", arguments.recipe]
            cost = run([*launch, f"train.seed={seed}", f"output={folder}"])
            results = json.loads(Path(folder, "results.json").read_text())
        scores = [f"{100 * part['top1']:.1f}" for part in (results["knn"], results["knn"]["untrained"])]
        rows.append([seed, *scores, results["run"]["precision"], f"{cost.seconds:.0f}", f"{cost.peak_bytes / 1e9:.2f}"])
    print(table(["seed", "kNN", "untrained", "precision", "seconds", "peak GB"], rows))
    print(f"kNN on raw pixels: {100 * Knn(Context()).score(raw_pixels('train'), raw_pixels('val'))['top1']:.1f}")


if __name__ == "__main__":
    main()
