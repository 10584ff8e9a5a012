"""How often a run that learns nothing is called better or worse: from scratch, from a download, and on bursts."""

import argparse
import contextlib
import io
import random
import sys
import tempfile
from collections import Counter

import numpy as np

import ssltk
from duplicate_sets import shifted
from measuring import table
from ssltk.data.bands import RGB
from ssltk.data.sources import open_source

RECIPES = ("byol", "adapt", "simclr", "distill", "byol_prelax", "adapt", "rotnet", "distill", "dino")
STEPS, SHOTS = (4, 20), 4


def bursts(source: str, count: int, seed: int) -> list[tuple[np.ndarray, int]]:
    """Shifted shots of each of some images. The labels are drawn by lot, so only a leak could raise a score."""
    draw = random.Random(seed)
    scenes = [RGB.load(record.content) for record in open_source(source).sample(count // SHOTS)]
    labelled = [(scene, draw.randrange(3)) for scene in scenes]
    return [(np.asarray(shifted(scene, draw)), label) for scene, label in labelled for _ in range(SHOTS)]


def idle_run(seed: int, arguments: argparse.Namespace) -> tuple[str, str, dict]:
    """The seed also chooses the recipe, the set, the steps, the number of images, and how they are divided.

    On bursts the run does learn: to tell the shots of one scene from all others, which is of no use for the labels.
    """
    draw, recipe, kind = (
        random.Random(seed),
        RECIPES[seed % len(RECIPES)],
        ("val", "folds", "val", "folds", "bursts")[seed % 5],
    )
    train, val = draw.choice(list(zip(arguments.sets[::2], arguments.sets[1::2], strict=True)))
    images = draw.choice(arguments.images)
    changes = {
        "data.train": train,
        "data.val": val if kind == "val" else False,
        "evaluation.max_images": images,
        "evaluation.report": False,
        "evaluators.linear": False,
        "optimizer.lr": 1e-12,
        "train.batch_size": 16,
        "train.seed": seed,
        "train.steps": draw.choice(STEPS),
        "train.threads": 1,
    }
    if kind == "bursts":
        del changes["optimizer.lr"]
        changes |= {"data.train": bursts(train, max(images, 120), seed), "train.steps": 40}
        changes["evaluation.max_images"] = max(images, 120)
    if recipe in ("adapt", "distill"):
        changes |= {"encoder.model": arguments.model, "views.size": 32}
        changes |= {"encoder.size": 64} if recipe == "adapt" else {"head.teacher": arguments.model, "head.size": 32}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        return recipe, kind, ssltk.train(recipe, {**changes, "output": folder})["verdict"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", metavar="TRAIN VAL", default=["sample:fashion/train", "sample:fashion/val"])
    parser.add_argument("--runs", type=int, default=45)
    parser.add_argument("--images", type=int, nargs="+", default=[30, 100, 300, 1000, 3000], help="to score")
    parser.add_argument("--model", default="resnet18.a1_in1k", help="for adapt and distill")
    arguments = parser.parse_args()
    rows = []
    for seed in range(arguments.runs):
        recipe, kind, verdict = idle_run(seed, arguments)
        ends = [f"{100 * end:+.1f}" for end in verdict["interval"]]
        rows.append([seed, recipe, kind, verdict["images"], verdict["groups"], *ends, verdict["outcome"]])
        print(*rows[-1], file=sys.stderr)
    print(table(["seed", "recipe", "scored by", "images", "groups", "from", "to", "outcome"], rows))
    print(dict(Counter(row[-1] for row in rows)))


if __name__ == "__main__":
    main()
