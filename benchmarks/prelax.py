"""The CIFAR-10 table of Prelax (Wang et al., 2021). The defaults are the published scale."""

import argparse
from pathlib import Path
from typing import NamedTuple

from measuring import table, train_all
from ssltk.commands.compare import mean_and_spread


class Row(NamedTuple):
    published: float
    recipe: str
    overrides: tuple[str, ...] = ()


# The margin is ssltk's choice. So is the reading that a residual term, taken out, leaves its views' plain similarity.
ROWS = {
    "SimSiam": Row(91.8, "simsiam"),
    "SimSiam + margin": Row(91.9, "simsiam", ("head.margin=0.5",)),
    "SimSiam + rotation as an augmentation": Row(87.9, "simsiam", ("views.augmentations.quarter_turn={}",)),
    "Prelax-std": Row(92.5, "prelax_std"),
    "Prelax-rot": Row(92.4, "prelax_rot"),
    "Prelax-all": Row(93.4, "prelax_all"),
    "std without R2S": Row(92.2, "prelax_std", ("constraints.r2s.alpha=0",)),
    "std without Sim": Row(91.7, "prelax_std", ("head.weight=0",)),
    "std without PL": Row(91.5, "prelax_std", ("constraints.augmentation_pl=false",)),
    "rot without R3S": Row(91.1, "prelax_rot", ("constraints.r3s.alpha=0",)),
    "rot without Sim": Row(79.8, "prelax_rot", ("head.weight=0",)),
    "rot without rotation PL": Row(91.9, "prelax_rot", ("constraints.rotation_pl=false",)),
}
REPEATED = ("SimSiam", "Prelax-all")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar10", type=Path, help="holds train-*.tar and test-*.tar")
    parser.add_argument("--epochs", type=float, default=800)
    parser.add_argument("--size", type=int, default=32)
    parser.add_argument("--width", type=int, default=64, help="of the ResNet-18; the heads shrink with it")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for every row")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), metavar="NAME", help="only these")
    parser.add_argument("--seeds", type=int, default=3, help="for SimSiam and Prelax-all")
    parser.add_argument("--jobs", type=int, default=1, help="how many runs share the cores")
    parser.add_argument("--output", type=Path, default=Path("runs/prelax"))
    arguments = parser.parse_args()

    width = arguments.width
    common = [f"data.train={arguments.cifar10}/train-*.tar", f"data.val={arguments.cifar10}/test-*.tar"]
    common += [f"train.epochs={arguments.epochs}", f"views.size={arguments.size}", "evaluation.report=false"]
    common += [f"encoder.args.channels={[width << stage for stage in range(4)]}"]
    common += [f"head.projection_dim={32 * width}", f"head.predictor_dim={8 * width}", *arguments.set]
    rows = {name: ROWS[name] for name in arguments.rows}
    runs, folders = {}, {name: [] for name in rows}
    for name, row in rows.items():
        for seed in range(arguments.seeds if name in REPEATED else 1):
            folder = arguments.output / f"{name.lower().replace(' + ', ' ').replace(' ', '-')}-{seed}"
            runs[folder] = [f"cifar10/{row.recipe}", *common, *row.overrides, f"train.seed={seed}"]
            folders[name].append(folder)
    results = train_all(runs, arguments.jobs)

    def cells(name: str, untrained: bool = False) -> list[object]:
        seeds = [[results[folder][evaluator] for folder in folders[name]] for evaluator in ("linear", "knn")]
        scores = [mean_and_spread([(x["untrained"] if untrained else x)["top1"] for x in some]) for some in seeds]
        return [len(folders[name]), *scores]

    lines = [["untrained", *cells(arguments.rows[0], untrained=True), ""]]
    lines += [[name, *cells(name), row.published] for name, row in rows.items()]
    print(table(["top-1", "seeds", "linear", "kNN", "published, linear"], lines))


if __name__ == "__main__":
    main()
