"""`adapt` against its download: kNN over seeds, and its whole time and memory against one frozen pass over the set."""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import fmean

from measuring import SSLTK, run, table
from ssltk.commands.compare import mean_and_spread


def sampled(source: Path, share: float, folder: Path) -> Path:
    """Links to an evenly spaced share of the files, in the same layout."""
    if share == 1:
        return source
    for file in sorted(path for path in source.rglob("*") if path.is_file())[:: round(1 / share)]:
        link = folder / file.relative_to(source)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file.absolute())
    return folder


def row(data: Path, arguments: argparse.Namespace, scratch: Path) -> list[object]:
    train, val = (sampled(data / split, arguments.share, scratch / "data" / split) for split in ("train", "val"))
    settings = [f"data.train={train}", f"data.val={val}", f"encoder.model={arguments.model}", *arguments.set]
    costs, scores = [], []
    for seed in range(arguments.seeds):
        folder = scratch / f"run-{seed}"
        costs.append(run([*SSLTK, "train", "adapt", *settings, f"train.seed={seed}", f"output={folder}"]))
        scores.append(json.loads((folder / "results.json").read_text())["knn"])
    embedding = [[*SSLTK, "embed", arguments.model, split, scratch / f"{split.name}.npz"] for split in (train, val)]
    frozen = sum(run(command).seconds for command in embedding) - run([*SSLTK, "plugins"]).seconds  # One start-up.
    seconds = fmean(cost.seconds for cost in costs)
    return [
        data.name,
        f"{100 * scores[0]['untrained']['top1']:.1f}",
        mean_and_spread([score["top1"] for score in scores]),
        f"{seconds:.0f}",
        f"{seconds / frozen:.1f}",
        f"{max(cost.peak_bytes for cost in costs) / 1e9:.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", type=Path, nargs="+", help="each holds train/ and val/")
    parser.add_argument("--model", default="vit_small_patch14_dinov2.lvd142m")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--share", type=float, default=1, help="of the images, for a quick timing")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="such as encoder.whiten=false")
    arguments = parser.parse_args()
    rows = []
    for data in arguments.sets:
        with tempfile.TemporaryDirectory() as scratch:
            rows.append(row(data, arguments, Path(scratch)))
    print(table(["set", "download", "adapted", "seconds", "frozen passes", "peak GB"], rows))


if __name__ == "__main__":
    main()
