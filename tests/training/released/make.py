"""Write format_N.tar.xz: run folders that a release made, and what that release went on to compute from them.

Run it with the release on the path, 94b136d for format 1 and 6cf7da2 for format 2:
PYTHONPATH=CHECKOUT:CHECKOUT/plugins python make.py
"""

import contextlib
import json
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

from PIL import Image

import ssltk
from ssltk.cli import app
from ssltk.errors import Interrupted
from ssltk.runs import FORMAT
from ssltk.training.trainer import Trainer

SMALL = [
    *("encoder.args.channels=[4, 4, 4, 4]", "encoder.args.stem_width=4", "train.steps=6", "train.batch_size=12"),
    *(
        "train.log_every=1",
        "train.precision=fp32",
        "train.threads=1",
        "evaluation.max_images=60",
        "evaluation.report=false",
    ),
]
FASHION = "data.train=sample:fashion/val"
NARROW = ["head.hidden_dim=8", "head.projection_dim=8"]
COMMANDS = {
    "prelax": [
        "byol_prelax",
        FASHION,
        *NARROW,
        *(f"constraints.{x}_pl.hidden_dim=8" for x in ("augmentation", "rotation")),
    ],
    "domains": [
        *("rotnet_mi", "data.train=sample:fashion-styles/val", "views.augmentations.flip=false"),
        *(f"constraints.{name}.hidden_dim=8" for name in ("domain_adversary", "mutual_information")),
    ],
    "lars": [
        *("byol", FASHION, *NARROW, "optimizer={name = 'lars', lr = 0.1}", "encoder.args.drop_path_rate=0.3"),
        *("data.cache=false", "data.shuffle=20"),
    ],
    "own recipe": ["own.toml"],
}
if FORMAT > 1:
    COMMANDS["respelt"] = ["supervised", "data.train=photos"]
    COMMANDS["literal"] = ["supervised", "data.train=photos", "data.literal=true"]
    COMMANDS["packed"] = ["supervised", "data.train=shards", "data.cache=false"]
OWN = """
data.train = "sample:fashion/val"
views = { size = 16, count = 3 }
encoder.model = "resnet10t"
head = { name = "simsiam", projection_dim = 8, predictor_dim = 8 }
constraints.r2s = {}
"""


def stop_at_step_3(trainer, batch, step=Trainer.step):
    if trainer.done == 3:
        raise Interrupted(2)
    return step(trainer, batch)


def write_photos():
    """In folders whose names a spreadsheet would rewrite."""
    for index in range(32):
        folder = Path("photos", ["007", "7", "NA", "x"][index % 4])
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (60 * (index % 4), 8 * index, 0)).save(folder / f"{index}.png")
    app(["pack", "photos", "shards"], standalone_mode=False)


def main():
    archive, expected, step = Path(__file__).with_name(f"format_{FORMAT}.tar.xz").resolve(), {}, Trainer.step
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(name):
        Path("own.toml").write_text(OWN)
        write_photos()
        for label, (recipe, *overrides) in COMMANDS.items():
            overrides += [*SMALL, "train.checkpoint_every=3"]
            results = ssltk.train(recipe, [*overrides, "output=finished"])
            losses = [json.loads(line)["loss"] for line in Path("finished/metrics.jsonl").read_text().splitlines()]
            expected[label] = {
                "recipe": recipe,
                "overrides": overrides,
                "losses": losses,
                "knn": results["knn"]["top1"],
            }
            if label == "prelax":
                expected[label]["features"] = ssltk.embed("finished", "sample:fashion/val").features[:5].tolist()
                text = Path("finished/results.json").read_text()
                Path("finished/results.json").write_text(text.replace(os.getcwd(), "/project"))
                os.rename("finished", "kept")
            shutil.rmtree("finished", ignore_errors=True)
            Trainer.step = stop_at_step_3
            with contextlib.suppress(Interrupted):
                ssltk.train(recipe, overrides)
            Trainer.step = step
        os.rename("kept", "finished")
        Path("expected.json").write_text(json.dumps(expected))
        with tarfile.open(archive, "w:xz") as tar:
            for path in sorted(Path().iterdir()):
                tar.add(path)


if __name__ == "__main__":
    main()
