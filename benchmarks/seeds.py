"""Train each row of a table over several seeds, and the settings that the papers' tables share."""

import argparse
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from measuring import train_all
from ssltk.commands.compare import mean_and_spread

USUAL_AUGMENTATIONS = (
    "views.augmentations.crop.scale=[0.3, 1.0]",
    "views.augmentations.color_jitter={p = 0.8, brightness = 0.4, contrast = 0.4, saturation = 0.2, hue = 0.1}",
    "views.augmentations.grayscale.p=0.2",
)


def parser_for(description: str, output: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", default="", help="a regular expression for the rows to run")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for every row")
    parser.add_argument("--jobs", type=int, default=1, help="how many runs share the cores")
    parser.add_argument("--output", type=Path, default=Path(output))
    return parser


def train_rows(rows: Mapping[str, Sequence[str]], arguments: argparse.Namespace) -> dict[str, list[dict]]:
    """Each row's results, one for each seed, from its recipe and overrides."""
    runs, folders = {}, {name: [] for name in rows if re.search(arguments.only, name)}
    for name in folders:
        for seed in range(arguments.seeds):
            folder = arguments.output / re.sub(r"\W+", "-", f"{name} {seed}".lower())
            runs[folder] = [*rows[name], "evaluation.report=false", *arguments.set, f"train.seed={seed}"]
            folders[name].append(folder)
    results = train_all(runs, arguments.jobs)
    return {name: [results[folder] for folder in some] for name, some in folders.items()}


def cell(seeds: Sequence[dict], key: str) -> str:
    """The mean and spread of the score under a dotted key."""
    for part in key.split("."):
        seeds = [scores[part] for scores in seeds]
    return mean_and_spread(seeds)


def pacs_data(folder: Path) -> list[str]:
    return [f"data.{split}={folder / split}" for split in ("train", "val")]


def cifar10_data(folder: Path, shards: str = "*") -> list[str]:
    return [f"data.train={folder}/train-{shards}.tar", f"data.val={folder}/test-*.tar"]
