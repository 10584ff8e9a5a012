"""BYOL and SimSiam with and without Prelax, at equal steps, on the sample, CIFAR-10 and PACS."""

from pathlib import Path

from measuring import table
from seeds import USUAL_AUGMENTATIONS, cell, cifar10_data, pacs_data, parser_for, train_rows


def main() -> None:
    parser = parser_for(__doc__, "runs/prelax_sets")
    parser.add_argument("cifar10", type=Path, help="holds train-{0..4}.tar and test-*.tar")
    parser.add_argument("pacs", type=Path, help="holds train/ and val/, as DOMAIN/CLASS/image")
    arguments = parser.parse_args()

    sets = {
        "sample": [],
        "CIFAR-10": [*cifar10_data(arguments.cifar10, "{0..1}"), *USUAL_AUGMENTATIONS],
        "PACS": [*pacs_data(arguments.pacs), *USUAL_AUGMENTATIONS],
    }
    rows = {
        f"{recipe}, {name}": [recipe, *data, "train.steps=600"]
        for name, data in sets.items()
        for recipe in ("byol", "byol_prelax", "simsiam", "simsiam_prelax")
    }
    results = train_rows(rows, arguments)
    lines = [[name, cell(seeds, "knn.top1"), cell(seeds, "linear.top1")] for name, seeds in results.items()]
    print(table(["top-1", "kNN", "linear"], lines))


if __name__ == "__main__":
    main()
