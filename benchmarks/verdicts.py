"""How often a run that learns nothing is called better or worse."""

import argparse
import contextlib
import io
import tempfile
from collections import Counter

import ssltk
from measuring import table

RECIPES = ("byol", "simclr", "byol_prelax", "rotnet", "dino")
IMAGES = (30, 100, 300, 1000, 3000)
STEPS = (4, 20, 60)


def idle_run(seed: int, sets: list[tuple[str, str]]) -> dict:
    """The seed also chooses the recipe, the set, the steps, the number of images, and whether there is a `val`."""
    train, val = sets[seed // 2 % len(sets)]
    changes = {
        "data.train": train,
        "data.val": val if seed % 2 else False,
        "evaluation.max_images": IMAGES[seed % len(IMAGES)],
        "evaluation.report": False,
        "evaluators.linear": False,
        "optimizer.lr": 1e-12,
        "train.seed": seed,
        "train.steps": STEPS[seed % len(STEPS)],
        "train.threads": 1,
    }
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        return ssltk.train(RECIPES[seed // len(IMAGES) % len(RECIPES)], {**changes, "output": folder})["verdict"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", metavar="TRAIN VAL", default=["sample:fashion/train", "sample:fashion/val"])
    parser.add_argument("--runs", type=int, default=40)
    arguments = parser.parse_args()
    sets, rows = list(zip(arguments.sets[::2], arguments.sets[1::2], strict=True)), []
    for seed in range(arguments.runs):
        verdict = idle_run(seed, sets)
        rows.append(
            [seed, verdict["images"], *(f"{100 * end:+.1f}" for end in verdict["interval"]), verdict["outcome"]]
        )
    print(table(["seed", "images", "from", "to", "outcome"], rows))
    print(dict(Counter(row[-1] for row in rows)))


if __name__ == "__main__":
    main()
