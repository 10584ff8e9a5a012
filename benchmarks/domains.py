"""What the two multi-domain constraints do to the shipped recipes, against pooling, on the sample and on PACS."""

import argparse
import re
from pathlib import Path
from statistics import fmean

from measuring import table, train_all
from ssltk.commands.compare import mean_and_spread
from ssltk.runs import read_metrics

ADVERSARY = "constraints.domain_adversary"
POOLED = [f"{ADVERSARY}=false", "constraints.mutual_information=false"]
SHORT = "train.steps=250"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pacs", type=Path, help="holds train/ and val/, as DOMAIN/CLASS/image")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--only", default="", help="a regular expression for the rows to run")
    parser.add_argument("--jobs", type=int, default=1, help="how many runs share the cores")
    parser.add_argument("--output", type=Path, default=Path("runs/domains"))
    arguments = parser.parse_args()

    sets = {"sample": [], "PACS": [f"data.{split}={arguments.pacs / split}" for split in ("train", "val")]}
    rows = {}
    for name, data in sets.items():
        rows["rotnet_mi", name, "250 steps, pooled"] = [*data, SHORT, *POOLED]
        rows["rotnet_mi", name, "250 steps, adversary at 1"] = [*data, SHORT, f"{ADVERSARY}.weight=1"]
    rows["rotnet_mi", "PACS", "adversary at 0"] = [*sets["PACS"], f"{ADVERSARY}.weight=0"]
    rows["rotnet_mi", "PACS", "at most 0.2"] = [*sets["PACS"], f"{ADVERSARY}.at_most=0.2"]
    for recipe in ("rotnet_mi", "aet_mi", "byol_mi"):
        rows[recipe, "sample", "pooled"], rows[recipe, "sample", "as shipped"] = POOLED, []

    rows = {row: changes for row, changes in rows.items() if re.search(arguments.only, " ".join(row))}

    def folder(row: tuple[str, ...], seed: int) -> Path:
        return arguments.output / "-".join([*row, str(seed)]).replace(",", "").replace(" ", "-")

    seeds, lean = range(arguments.seeds), ["evaluation.report=false", "evaluators.linear=false"]
    runs = {
        folder(row, x): [row[0], *changes, *lean, f"train.seed={x}"] for row, changes in rows.items() for x in seeds
    }
    results, lines = train_all(runs, arguments.jobs), []
    for row in rows:
        scores = [
            mean_and_spread([results[folder(row, x)][name]["top1"] for x in seeds]) for name in ("knn", "domain_probe")
        ]
        lines.append([*row, *scores, " ".join(final_information(folder(row, seed)) for seed in seeds)])
    print(table(["recipe", "data", "run", "kNN", "domain probe", "domain information, last tenth"], lines))


def final_information(folder: Path) -> str:
    values = [line.get("domain_adversary/measure") for line in read_metrics(folder / "metrics.jsonl")]
    return "-" if values[-1] is None else f"{fmean(values[-max(len(values) // 10, 1) :]):.3f}"


if __name__ == "__main__":
    main()
