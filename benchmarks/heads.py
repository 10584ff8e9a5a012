"""Every head's recipe for the bundled sample, cut to the same number of steps, on the sample or on other images."""

import argparse
import contextlib
import io
import tempfile

import ssltk
from measuring import table

RECIPES = (
    *("byol", "simsiam", "fastsiam", "simclr", "moco", "nnclr", "barlow_twins", "vicreg", "lejepa", "swav", "dino"),
    *("dinov2", "mae", "rotnet", "aet", "supervised"),
)


def row(recipe: str, steps: int, overrides: list[str]) -> list[str]:
    """The evaluator that decides the verdict, its score at the start and at the end, and the verdict."""
    evaluator, unused = ("linear", "knn") if recipe == "mae" else ("knn", "linear")
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        quick = [f"output={folder}", f"train.steps={steps}", "evaluation.report=false", f"evaluators.{unused}=false"]
        results = ssltk.train(recipe, [*quick, *overrides])
    scores = [f"{100 * part['top1']:.1f}" for part in (results[evaluator]["untrained"], results[evaluator])]
    return [f"`{recipe}`", evaluator, *scores, results["verdict"]["outcome"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="such as data.train=X")
    parser.add_argument("recipes", nargs="*", default=RECIPES)
    arguments = parser.parse_args()
    rows = [row(recipe, arguments.steps, arguments.set) for recipe in arguments.recipes]
    print(table(["recipe", "score", "start", "trained", "verdict"], rows))


if __name__ == "__main__":
    main()
