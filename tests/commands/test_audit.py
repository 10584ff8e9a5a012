import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import ssltk
from ssltk import UserError
from ssltk.cli import main

SMALL = {"views.size": 8}


def colours():
    return torch.nn.BatchNorm2d(3)


def scene(seed, kind):
    coarse = np.random.default_rng(seed).integers(0, 150, (8, 8, 3), dtype=np.uint8)
    coarse[..., kind] += 100
    return Image.fromarray(coarse).resize((40, 40), Image.Resampling.BICUBIC)


def save(image, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


@pytest.fixture
def collection():
    for number in range(60):
        save(scene(number, number % 2), f"set/{'val' if number < 12 else 'train'}/kind{number % 2}/{number}.png")
    shutil.copy("set/train/kind0/20.png", "set/train/kind0/=<b>copy.png")
    save(ImageOps.mirror(scene(21, 1)).resize((30, 30)), "set/val/kind1/mirrored.jpg")
    save(scene(100, 0), "set/train/kind1/wrong.png")
    save(scene(101, 2), "set/train/kind1/blue.png")
    return Path("set")


def test_it_finds_one_of_each_problem_and_changes_nothing(collection):
    before = {file: file.read_bytes() for file in collection.rglob("*.*")}
    found = ssltk.audit(colours(), collection, "out.csv", overrides=SMALL)
    assert sorted(found.groups) == [
        ["train/kind0/20.png", "train/kind0/=<b>copy.png"],
        ["train/kind1/21.png", "val/kind1/mirrored.jpg"],
    ]
    assert found.leaks == [("val/kind1/mirrored.jpg", "train/kind1/21.png")]
    assert found.outliers[0] == "train/kind1/blue.png"
    assert found.doubted["train/kind1/wrong.png"] == "kind0" and len(found.doubted) <= 2
    assert {file: file.read_bytes() for file in collection.rglob("*.*")} == before

    header, leak, copy, *_ = csv.reader(Path("out.csv").read_text().splitlines())
    assert header == ["key", "problem", "score", "other"] and leak[1] == "leak"
    assert copy == ["train/kind0/=<b>copy.png", "duplicate", "1.0000", "train/kind0/20.png"]
    page = Path("out.html").read_text()
    assert "&lt;b&gt;copy" in page and page.count("data:image/jpeg") >= 10


def test_a_tables_column_gives_the_splits(collection):
    rows = [f"{x.as_posix()},{x.parts[-2]},{x.parts[1].replace('val', 'test')}" for x in collection.rglob("*.*")]
    Path("table.csv").write_text("\n".join(["path,label,split", *sorted(rows, reverse=True)]))
    found = ssltk.audit(colours(), "table.csv", overrides=SMALL)
    assert found.leaks == [("set/val/kind1/mirrored.jpg", "set/train/kind1/21.png")]
    assert "set/train/kind1/wrong.png" in found.doubted


@pytest.mark.parametrize("count", [1, 2, 3, 13])
def test_a_few_equal_images_are_one_group(count):
    found = ssltk.audit(colours(), np.zeros((count, 8, 8, 3), np.uint8), overrides=SMALL)
    assert (list(map(len, found.groups)), found.leaks, found.outliers) == ([count] * (count > 1), [], [])


def test_the_command_keeps_a_page_that_it_did_not_write(finished, images):
    with pytest.raises(SystemExit, match="0"):
        main(["audit", str(finished), str(images / "val"), "first.csv"])
    assert Path("first.csv").exists() and Path("first.html").exists()
    Path("out.html").write_text("mine")
    with pytest.raises(UserError, match=r"out\.html exists"):
        ssltk.audit(finished, images / "val", "out.csv")
