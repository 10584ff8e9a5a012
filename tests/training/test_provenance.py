"""A run knows what made it, keeps no secret, and overwrites nothing of anybody else's."""

import contextlib
import functools
import http.server
import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from collection import TINY, encoded, metrics_of, photo, same_weights, write_tar
from marked import fit_briefly, write_scenes

import ssltk
from ssltk import UserError
from ssltk.errors import Diverged
from ssltk.runs import RunFolder

PLUGIN = """
import ssltk

class Mine(ssltk.Constraint):
    def forward(self, step):
        return {} * step.features("x1").square().mean()

@ssltk.hookimpl
def ssltk_constraints():
    return dict(mine=Mine)
"""
MINE = ["plugins=mine.py", "constraints.mine={}"]


def folder_of(results):
    return Path(results["run"]["folder"])


def test_edited_plugin_code_is_another_run_and_the_folder_keeps_the_old_code(tiny, train):
    Path("mine.py").write_text(PLUGIN.format(1))
    first, _ = ssltk.train(tiny, MINE), train(*MINE)
    Path("mine.py").write_text(PLUGIN.format(7))  # Of the same size, and likely in the same second.
    second = ssltk.train(tiny, MINE)
    assert folder_of(second) != folder_of(first) and not same_weights(folder_of(first), folder_of(second))
    with pytest.raises(UserError, match=r"the code of mine\.py"):
        train(*MINE)
    assert Path("run/plugins/mine.py").read_text() == PLUGIN.format(1)
    ssltk.train("run", ["output=again"])
    assert same_weights("again", "run")


def test_the_code_of_an_installed_plugin_counts_too(train, install):
    install("their_idea", PLUGIN.format(1))
    train("constraints.mine={}")
    Path("site/their_idea.py").write_text(PLUGIN.format(22))
    with pytest.raises(UserError, match=r"the code of their_idea\.py"):
        train("constraints.mine={}")


def test_objects_stand_for_names_and_count_by_content(tiny):
    class Mine(ssltk.Constraint):
        def forward(self, step):
            return step.features("x1").square().mean()

    images = np.stack([np.asarray(photo(20, 20, seed)) for seed in range(16)])
    model = timm.create_model("test_resnet", num_classes=0)
    given = {"data.train": images, "encoder.model": model, "constraints.mine": Mine, "constraints.mine.weight": 0.5}
    first = folder_of(ssltk.train(tiny, given))
    [line, _] = metrics_of(first)
    assert line["loss"] == pytest.approx(line["byol"] + 0.5 * line["mine"], rel=1e-5)
    assert folder_of(ssltk.train(tiny, given | {"data.train": images.copy()})) == first

    class Other(Mine):
        def forward(self, step):
            return -super().forward(step)

    Other.__name__ = "Mine"
    others = {"data.train": 255 - images, "encoder.model": timm.create_model("test_resnet"), "constraints.mine": Other}
    for key, value in others.items():
        with pytest.raises(UserError, match=r"different recipe|has changed"):
            ssltk.train(tiny, given | {key: value, "output": first})
    with pytest.raises(UserError, match="give a component's class"):
        ssltk.train(tiny, {"constraints.mine": Mine(None)})


def test_a_moved_project_keeps_its_run_and_prints_its_new_place(images, capsys):
    shutil.copytree(images, "one")
    Path("one/tiny.toml").write_text(TINY)
    options = ["data.train=train", "data.val=val", "train.seed=2"]
    with contextlib.chdir("one"):
        before = ssltk.train("tiny.toml", options)
    shutil.move("one", "two")
    with contextlib.chdir("two"):
        after = ssltk.train("tiny.toml", options)
        assert list(Path("runs").absolute().iterdir()) == [folder_of(after)]
        assert ssltk.evaluate(folder_of(after))["knn"]["top1"] == before["knn"]["top1"]
        folder_of(after).rename("runs/renamed")
        capsys.readouterr()
        ssltk.train("tiny.toml", [*options, "output=runs/renamed"])
    printed = capsys.readouterr().out
    assert "local-dir:runs/renamed/encoder" in printed and folder_of(after).name not in printed


@pytest.mark.parametrize("split", ["train", "val"])
def test_a_finished_run_does_not_pass_its_scores_off_for_other_images(train, images, split):
    shutil.copytree(images, "data")
    options = ["data.train=data/train", "data.val=data/val"]
    train(*options)
    file = Path(f"data/{split}/day/down/0.png")
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    with pytest.raises(UserError, match=rf"data\.{split} has changed"):
        train(*options)


def test_a_finished_run_does_not_pass_its_scores_off_for_other_groups(train, images):
    def write(group_of):
        files = sorted((images / "train").rglob("*.png"))
        rows = (f"{file},{file.parent.name},{group_of(row)}\n" for row, file in enumerate(files))
        Path("set.csv").write_text("path,label,patient\n" + "".join(rows))

    options = ["data.train=set.csv", "data.val=false", "data.columns.group=patient"]
    write(lambda row: row // 2)
    first = train(*options)
    assert train(*options) == first
    write(lambda row: row // 4)
    with pytest.raises(UserError, match="a group or a mask has changed"):
        train(*options)


def test_a_finished_run_does_not_pass_its_scores_off_for_other_masks(train, monkeypatch):
    fit_briefly(monkeypatch)
    options = [f"data.train={write_scenes('drawn', range(8))}", "data.val=false"]
    train(*options)
    shutil.copy("drawn/masks/0.png", "drawn/masks/1.png")
    with pytest.raises(UserError, match="a group or a mask has changed"):
        train(*options)


def test_other_weights_at_the_same_path_are_another_run(train, finished):
    shutil.copytree(finished / "encoder", "weights")
    train("encoder.model=local-dir:weights")
    shutil.copy(finished / "start/model.safetensors", "weights")
    with pytest.raises(UserError, match=r"encoder\.model"):
        train("encoder.model=local-dir:weights")


def test_no_secret_is_kept_and_a_renewed_signature_finds_the_run(tiny, capsys):
    write_tar("served/a.tar", {f"{index}.png": encoded(photo(seed=index)) for index in range(15)} | {"bad.png": b"?"})
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory="served")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"data.train=http://me:hunter2@127.0.0.1:{server.server_port}/a.tar?Signature=hunter"
        first = ssltk.train(tiny, [f"{url}3", "evaluation.report=true", "train.trackers=['tensorboard']"])
        assert folder_of(ssltk.train(tiny, [f"{url}4"])) == folder_of(first)
        with pytest.raises(UserError, match="again"):
            ssltk.evaluate(folder_of(first))
        server.shutdown()
    assert not [file for file in Path("runs").rglob("*") if file.is_file() and b"hunter" in file.read_bytes()]
    assert "hunter" not in capsys.readouterr().out + json.dumps(first)


def test_a_finished_run_goes_on_with_more_steps(train):
    constant = "schedule={name = 'constant', warmup = 0}", "head.name=simclr", "head.hidden_dim=8"
    first = train(*constant)
    assert train(*constant, "train.steps=8")["run"]["steps"] == 8
    train(*constant, "train.steps=8", "output=unbroken")
    assert same_weights("run", "unbroken")
    assert json.loads(Path("run/results-000000004.json").read_text()) == first
    with pytest.raises(UserError, match=r"train\.steps: 8 there, 6 here"):
        train(*constant, "train.steps=6")
    assert RunFolder(Path("run")).finished


@pytest.mark.parametrize("remedy", ["optimizer.lr=0.001", "optimizer.clip_norm=1e-6"])
def test_a_diverged_run_goes_on_as_its_message_advises(tiny, remedy):
    options = ["head={name = 'vicreg', hidden_dim = 8, projection_dim = 8}", "optimizer.name=momentum"]
    options += ["optimizer.lr=1000.0", "schedule.warmup=0.9", "train.steps=20", "train.checkpoint_every=1"]
    with pytest.raises(Diverged, match=r"not finite.*lower optimizer\.lr.*clip_norm"):
        ssltk.train(tiny, options)
    [diverged] = Path("runs").absolute().iterdir()
    with pytest.raises(UserError, match="different recipe"):
        ssltk.train(tiny, [*options, "optimizer.lr=2000.0", f"output={diverged}"])
    results = ssltk.train(tiny, [*options, remedy])
    assert folder_of(results) == folder_of(ssltk.train(tiny, [*options, remedy])) == diverged
    assert any(remedy.partition("=")[0] in note for note in results["verdict"]["notes"])
    weights = torch.load(next(diverged.glob("checkpoints/*/pytorch_model.bin")))
    assert max(x.abs().max() for name, x in weights.items() if name.endswith("weight")) < 1000


def test_only_its_own_checkpoints_and_drafts_are_deleted(train):
    train()
    others = [Path("run", name) for name in ("checkpoints/best.pt", "checkpoints/step-7", ".notes.1.partial")]
    own = Path("run/.results.json.1.partial")
    for file in (*others, own):
        file.touch()
    train("train.steps=6")
    assert all(file.exists() for file in others) and not own.exists()


@pytest.mark.parametrize("output", ["photos", "photos/day"])
def test_the_folder_of_the_images_is_no_run_folder(train, images, output):
    shutil.copytree(images / "train", "photos")
    before = sorted(Path("photos").rglob("*"))
    with pytest.raises(UserError, match=r"holds the images of data\.train"):
        train("data.train=photos", f"output={output}")
    assert sorted(Path("photos").rglob("*")) == before


def test_a_name_cannot_start_a_line(train, images, capsys):
    shutil.copytree(images / "train", "photos")
    Path("photos/day/down/x\nverdict      splendid.png").write_bytes(b"?")
    train("data.train=photos")
    assert sum(line.startswith("verdict") for line in capsys.readouterr().out.splitlines()) == 1
