"""The PACS table of Feng, Xu and Tao at a reduced scale: SVM scores at conv5 / fc7, and the domain probe."""

import argparse
from pathlib import Path

from measuring import table, train_all
from ssltk.commands.compare import mean_and_spread

DOMAINS = ("art_painting", "cartoon", "photo", "sketch")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pacs", type=Path, help="holds train/ and val/, as DOMAIN/CLASS/image")
    parser.add_argument("--size", type=int, default=96)
    parser.add_argument("--epochs", type=float, default=15)
    parser.add_argument("--lr", type=float, default=0.05, help="the paper's 0.01 is for far longer runs")
    parser.add_argument("--adversary", type=float, default=0.1, help="lambda_u")
    parser.add_argument("--information", type=float, default=0.1, help="lambda_l")
    parser.add_argument("--seeds", type=int, default=3, help="for RotNet pooled and with both constraints")
    parser.add_argument("--jobs", type=int, default=1, help="how many runs share the cores")
    parser.add_argument("--output", type=Path, default=Path("runs/pacs"))
    arguments = parser.parse_args()

    common = [f"data.{split}={arguments.pacs / split}" for split in ("train", "val")]
    common += [f"views.size={arguments.size}", f"encoder.args.grid={max((arguments.size - 31) // 32, 1)}"]
    common += [f"train.epochs={arguments.epochs}", f"optimizer.lr={arguments.lr}", "schedule.name=cosine"]
    common += ["evaluation.report=false", "train.compile=false"]
    adversary = f"constraints.domain_adversary={{weight = {arguments.adversary}, hidden_dim = 64}}"
    information = f"constraints.mutual_information.weight={arguments.information}"
    variants = {"pooled": [], "adversary only": [adversary], "MI only": [information], "both": [adversary, information]}
    rows = [("rotnet", variant) for variant in variants] + [(x, y) for x in ("aet", "byol") for y in ("pooled", "both")]

    runs, folders = {}, {}
    for head, variant in rows:
        for seed in range(arguments.seeds if head == "rotnet" and variant in ("pooled", "both") else 1):
            folder = arguments.output / f"{head}-{variant.split()[0].lower()}-{seed}"
            runs[folder] = [f"pacs/{head}", *common, *variants[variant], f"train.seed={seed}"]
            folders.setdefault((head, variant), []).append(folder)
    results = train_all(runs, arguments.jobs)

    lines = [["untrained", *cells([results[folder] for folder in folders[rows[0]]], untrained=True)]]
    lines += [[", ".join(row), *cells([results[folder] for folder in folders[row]], untrained=False)] for row in rows]
    print(table(["conv5 / fc7", "seeds", *DOMAINS, "average", "domain probe"], lines))


def cells(seeds: list[dict], untrained: bool) -> list[object]:
    def of(scores: dict) -> dict:
        return scores["untrained"] if untrained else scores

    layers = [[of(results["svm"]["layers"][layer]) for results in seeds] for layer in ("conv5", "fc7")]
    by_domain = [
        " / ".join(mean_and_spread([x["domains"][name]["top1"] for x in layer]).split()[0] for layer in layers)
        for name in DOMAINS
    ]
    average = " / ".join(mean_and_spread([scores["top1"] for scores in layer]) for layer in layers)
    return [len(seeds), *by_domain, average, mean_and_spread([of(x["domain_probe"])["top1"] for x in seeds])]


if __name__ == "__main__":
    main()
