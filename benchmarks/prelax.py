"""The CIFAR-10 table of Prelax (Wang et al., 2021), in ssltk's form. The default is the published scale."""

from pathlib import Path
from typing import NamedTuple

from measuring import table
from seeds import USUAL_AUGMENTATIONS, cell, cifar10_data, parser_for, train_rows


class Row(NamedTuple):
    published: float
    recipe: str
    overrides: tuple[str, ...] = ()


# The margin is ssltk's choice.
ROWS = {
    "SimSiam": Row(91.8, "simsiam"),
    "SimSiam + margin": Row(91.9, "simsiam", ("head.margin=0.5",)),
    "SimSiam + rotation as an augmentation": Row(87.9, "simsiam", ("views.augmentations.quarter_turn={}",)),
    "Prelax-std": Row(92.5, "prelax_std"),
    "Prelax-rot": Row(92.4, "prelax_rot"),
    "Prelax-all": Row(93.4, "prelax_all"),
    "std without R2S": Row(92.2, "prelax_std", ("constraints.r2s=false",)),
    "std without Sim": Row(91.7, "prelax_std", ("head.weight=0",)),
    "std without PL": Row(91.5, "prelax_std", ("constraints.augmentation_pl=false",)),
    "rot without R3S": Row(91.1, "prelax_rot", ("constraints.r3s=false",)),
    "rot without Sim": Row(79.8, "prelax_rot", ("head.weight=0",)),
    "rot without rotation PL": Row(91.9, "prelax_rot", ("constraints.rotation_pl=false",)),
}
SMALL = {
    "simsiam": ["simsiam"],
    "prelax_std": ["simsiam_prelax", "views.rotated=false", "constraints.r3s=false", "constraints.rotation_pl=false"],
    "prelax_rot": ["simsiam_prelax", "constraints.r2s=false", "constraints.augmentation_pl=false"],
    "prelax_all": ["simsiam_prelax"],
}


def main() -> None:
    parser = parser_for(__doc__, "runs/prelax")
    parser.add_argument("cifar10", type=Path, help="holds train-{0..4}.tar and test-*.tar")
    parser.add_argument("--small", action="store_true", help="the sample's encoder, for 600 steps on 20,000 images")
    arguments = parser.parse_args()

    rows = {}
    for name, row in ROWS.items():
        if arguments.small:
            data = cifar10_data(arguments.cifar10, "{0..1}")
            rows[name] = [*SMALL[row.recipe], *data, *USUAL_AUGMENTATIONS, "train.steps=600", *row.overrides]
        else:
            rows[name] = [f"cifar10/{row.recipe}", *cifar10_data(arguments.cifar10), *row.overrides]
    lines = [
        [name, cell(seeds, "knn.top1"), cell(seeds, "linear.top1"), ROWS[name].published]
        for name, seeds in train_rows(rows, arguments).items()
    ]
    print(table(["top-1", "kNN", "linear", "published, linear"], lines))


if __name__ == "__main__":
    main()
