"""Run folders and shards that earlier releases made. released/make.py says how."""

import json
import tarfile
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from collection import metrics_of
from PIL import Image

import ssltk
from ssltk import UserError
from ssltk.errors import Interrupted
from ssltk.training.trainer import Trainer


@pytest.fixture(params=[1, 2])
def stored(request, monkeypatch):
    """They were made on a processor with bf16, in which Muon then orthogonalises."""
    monkeypatch.setattr("ssltk.patches.orthogonalising_in_fp32", nullcontext)
    with tarfile.open(Path(__file__).parent / "released" / f"format_{request.param}.tar.xz") as archive:
        archive.extractall(filter="data")
    return json.loads(Path("expected.json").read_text())


def assert_losses(folder, run, first_new):
    """Muon rounds to bf16, so its later steps differ a little from machine to machine."""
    losses, with_muon = [line["loss"] for line in metrics_of(folder)], "muon" in Path(folder, "recipe.toml").read_text()
    assert losses[first_new] == pytest.approx(run["losses"][first_new], rel=1e-4)
    assert losses == pytest.approx(run["losses"], rel=0.03 if with_muon else 1e-3)


@pytest.mark.parametrize(
    ("stored", "name"),
    [(1, name) for name in ("prelax", "domains", "own recipe")] + [(2, name) for name in ("lars", "respelt", "packed")],
    indirect=["stored"],
)
def test_the_same_command_resumes_a_run_with_the_loss_that_it_began_with(stored, name, monkeypatch, capsys):
    run, folders, step = stored[name], set(Path("runs").iterdir()), Trainer.step

    def stopping(trainer, batch):
        if trainer.done == 5:
            raise Interrupted(2)
        return step(trainer, batch)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):  # The second resumption is from today's format.
        patch.setattr(Trainer, "step", stopping)
        ssltk.train(run["recipe"], [*run["overrides"], "train.checkpoint_every=1"])
    results = ssltk.train(run["recipe"], run["overrides"])
    printed = capsys.readouterr().out
    assert "from step 3" in printed and "from step 5" in printed and set(Path("runs").iterdir()) == folders
    assert_losses(results["run"]["folder"], run, first_new=3)


@pytest.mark.parametrize(("stored", "name"), [(1, "lars")], indirect=["stored"])
def test_a_run_whose_behaviour_is_gone_resumes_and_says_what_differs(stored, name, capsys):
    results = ssltk.train(stored[name]["recipe"], stored[name]["overrides"])
    assert "resuming     from step 3" in capsys.readouterr().out
    assert "from step 3, moving averages and frozen modules no longer have dropout" in results["verdict"]["notes"]
    losses = [line["loss"] for line in metrics_of(results["run"]["folder"])]
    assert losses[:3] == stored[name]["losses"][:3] and len(losses) == 6


@pytest.mark.parametrize("stored", [2], indirect=True)
def test_a_run_that_read_its_set_word_for_word_keeps_its_classes(stored):
    run = stored["literal"]
    [folder] = [file.parent for file in Path("runs").glob("*/recipe.toml") if "literal = true" in file.read_text()]
    with pytest.raises(UserError, match=r"data\.literal: this key is gone.*spelling"):
        ssltk.train(run["recipe"], run["overrides"])
    results = ssltk.train(run["recipe"], [x for x in run["overrides"] if "literal" not in x] + [f"output={folder}"])
    assert results["knn"]["classes"].keys() == {"007", "7", "NA", "x"}
    assert_losses(folder, run, first_new=3)


@pytest.mark.parametrize("stored", [2], indirect=True)
def test_a_run_resumes_beside_files_that_its_release_left_out_but_not_beside_other_new_ones(stored):
    run = stored["respelt"]
    Image.new("RGB", (8, 8)).save("photos/x/new.png")
    recipes = {file.parent: file.read_text() for file in Path("runs").glob("*/recipe.toml")}
    [folder] = [folder for folder, text in recipes.items() if "photos" in text and "literal = true" not in text]
    options = [*run["overrides"], f"output={folder}"]
    with pytest.raises(UserError, match="has changed"):
        ssltk.train(run["recipe"], options)
    Image.open("photos/x/new.png").save("photos/x/new.jp2")
    Path("photos/x/new.png").unlink()
    notes = ssltk.train(run["recipe"], options)["verdict"]["notes"]
    assert any(note.startswith("from step 3, data.train is read with its HEIC") for note in notes)


def test_a_stored_recipe_repeats_its_run(stored):
    ssltk.train("finished", ["output=again"])
    assert_losses("again", stored["prelax"], first_new=0)


def test_a_finished_run_prints_gives_its_features_and_goes_on(stored):
    run = stored["prelax"]
    options = [*run["overrides"], "output=finished"]
    assert ssltk.train(run["recipe"], options)["knn"]["top1"] == run["knn"]
    leeway = 0.2 if "format = 1" in Path("finished/recipe.toml").read_text() else 0.05  # Its folds knew no groups.
    assert ssltk.evaluate("finished")["knn"]["top1"] == pytest.approx(run["knn"], abs=leeway)
    features = ssltk.embed("finished", "sample:fashion/val").features
    np.testing.assert_allclose(features[:5], run["features"], rtol=1e-3, atol=1e-4)
    for other in (["byol_prelax", "optimizer.lr=0.5"], ["byol"]):
        with pytest.raises(UserError, match="different recipe"):
            ssltk.train(other[0], [x for x in options if other[1:] or not x.startswith("constraints")] + other[1:])
    assert ssltk.train(run["recipe"], [*options, "train.steps=8"])["run"]["steps"] == 8
