"""pack, embed, eval and neighbours as whole commands, start-up included, on a small input and a large one."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from measuring import SSLTK, run
from suites.setting import Section, Setting
from suites.starting import NO_EVALUATION


def measure(setting: Setting) -> Iterator[Section]:
    """The encoder is the sample recipe's, which is so small that it hides none of the commands' own cost."""
    inputs = setting.inputs
    folders = {
        "JPEGs": inputs.image_folder(inputs.large, setting.amount(100, 100, 20)),
        "PNGs": inputs.image_folder(inputs.small, setting.amount(50_000, 50_000, 40)),
    }
    with tempfile.TemporaryDirectory() as name:
        here, rows = Path(name), {}
        run([*SSLTK, "train", "byol", "train.steps=1", *NO_EVALUATION, f"output={here}/run"])
        for kind, folder in folders.items():
            images, shards = sorted(folder.glob("*/*")), here / kind
            scoring = [f"data.train={shards}", "evaluation.max_images=50000", "evaluators.linear={}"]
            commands = {
                "pack": ["pack", folder, shards],
                "embed": ["embed", here / "run", shards, here / "features.npz"],
                "eval": ["eval", here / "run", *scoring],
                "neighbours": ["neighbours", here / "run", shards, images[0], "--sheet", here / "sheet.png"],
            }
            for command, arguments in commands.items():
                cost = run([*SSLTK, *arguments])
                row = {
                    "seconds": cost.seconds,
                    "images/s": len(images) / cost.seconds,
                    "peak GB": cost.peak_bytes / 1e9,
                }
                rows[f"{command}, {len(images):,} {kind}"] = row
    yield Section("Commands", rows)
