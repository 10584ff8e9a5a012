"""docs/tutorial.md, followed to the letter. Only the models are tiny, and the training short."""

import csv
import re
import shlex
from pathlib import Path

import numpy as np
import timm
from collection import ROOT, fill_in, photo
from PIL import Image
from timm.models import save_for_hf

import ssltk

SHORT = ["train.steps=2", "train.batch_size=4", "train.threads=1", "train.precision=fp32", "views.size=32"]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), flags=re.DOTALL)


def lay_out_photos():
    for index in range(1, 16):
        folder = Path("photos", ("", "oak", "birch")[index % 3])
        folder.mkdir(parents=True, exist_ok=True)
        turned = Image.Exif()
        turned[0x0112] = 6
        photo(seed=index).save(folder / f"{index:04}.jpg", exif=turned)


def download(name, **args):
    model = timm.create_model(name, **args)
    model.pretrained_cfg["input_size"] = (3, 32, 32)
    save_for_hf(model, name, model_args=args, safe_serialization=True)
    return f"encoder.model=local-dir:{name}"


def test_the_tutorial_ends_with_labels_and_a_model_that_agrees_with_them(command, capsys):
    lay_out_photos()
    assert all(Path(name).is_file() for name in blocks("tutorial.md", "")[0].split())
    tiny = {
        "adapt": [download("test_vit", img_size=32)],
        "distill": [download("test_resnet"), "evaluation.report=false"],
    }
    for line in "".join(blocks("tutorial.md", "sh")).splitlines():
        program, *words = shlex.split(line)
        extra = [*SHORT, *tiny[words[1]]] if words[0] == "train" else []
        assert (program, command(*words, *extra)) == ("ssltk", 0), capsys.readouterr().err
        if words[0] == "select":
            fill_in("table.csv", lambda key: ("oak", "birch", "")[int(key[-8:-4]) % 2 if key != "0003.jpg" else 2])
    assert re.search(r"^verdict", capsys.readouterr().out, flags=re.MULTILINE)
    prose = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
    assert [name for name in re.findall(r"`(runs/\S+|\w[\w.]*\.(?:csv|html))`", prose) if not Path(name).exists()] == []

    names = {}
    exec("".join(blocks("tutorial.md", "python")), names)
    [embedded] = ssltk.embed("runs/adapted", "photos/0003.jpg").features
    np.testing.assert_allclose(names["features"][0].detach(), embedded, atol=0.01 * np.abs(embedded).max())
    with open("labels.csv", newline="") as stream:
        [row] = [row for row in csv.DictReader(stream) if row["key"] == "0003.jpg"]
    assert names["label"] == row["label"]
    assert abs(names["probabilities"].max() - float(row["confidence"])) < 0.02

    Path("runs/small").rename("runs/mine")
    exec("".join(blocks("commands.md", "python")), names)
    assert len(names["nearest"]) == 5
    assert len(names["prediction"].labels) == 40
