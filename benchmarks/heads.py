"""Every head's recipe on the bundled sample, each given the same training time."""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path
from statistics import median

import ssltk
from measuring import table
from ssltk.runs import read_metrics

HEADS = ("byol", "simsiam", "simclr", "moco", "barlow_twins", "vicreg", "dino", "rotnet", "aet", "supervised")


def train(recipe: str, overrides: dict[str, object]) -> tuple[dict, list[float]]:
    """The results, and the seconds that each step took."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        results = ssltk.train(recipe, {"output": folder, "evaluation.report": False, "train.log_every": 1, **overrides})
        lines = read_metrics(Path(folder, "metrics.jsonl"))
    return results, [results["run"]["batch_size"] / line["images_per_second"] for line in lines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("recipes", nargs="*", default=[*HEADS, "byol_prelax"])
    arguments, rows = parser.parse_args(), []
    for recipe in arguments.recipes:
        _, trial = train(recipe, {"train.steps": 30, "evaluation.max_images": 50})
        results, seconds = train(recipe, {"train.steps": round(arguments.seconds / median(trial))})
        scores = [f"{100 * part['top1']:.1f}" for part in (results["knn"], results["knn"]["untrained"])]
        rows.append([f"`{recipe}`", *scores, len(seconds), f"{sum(seconds):.0f}"])
    print(table(["recipe", "kNN", "untrained", "steps", "seconds"], rows))


if __name__ == "__main__":
    main()
