"""eval and compare."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from collection import photo

import ssltk
from ssltk import UserError
from ssltk.cli import main


def command(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code


def test_eval_repeats_a_runs_scores_and_leaves_its_folder_alone(finished):
    stored = (finished / "results.json").read_text()
    results = ssltk.evaluate(finished, ["evaluators.linear.augment=2", "output=scores"])
    assert results["knn"] == json.loads(stored)["knn"]
    assert json.loads(Path("scores/results.json").read_text())["linear"] == results["linear"]
    ssltk.evaluate(finished, ["output=other/results.json"])
    assert json.loads(Path("other/results.json").read_text())["knn"] == results["knn"]
    for output in (finished, finished / "results.json"):
        with pytest.raises(UserError, match="belongs to a run"):
            ssltk.evaluate(finished, {"output": output})
    assert (finished / "results.json").read_text() == stored


def test_eval_uses_the_images_named_now_in_place_of_a_runs_transfer_set(train, images):
    train(f"evaluation.train={images}/val/day", f"evaluation.val={images}/val/night")
    counts = [
        [ssltk.evaluate("run", [change])["knn"]["settings"][f"{part}_images"] for part in ("train", "val")]
        for change in (f"data.train={images}/train", f"data.val={images}/train/day")
    ]
    assert counts == [[86, 10], [18, 48]]
    with pytest.raises(UserError, match="nothing is trained here"):
        ssltk.evaluate("run", ["train.steps=5"])


def test_every_evaluator_works_on_any_layer_per_domain_and_beside_the_start(finished, images):
    rows = [f"{file},{file.parent.name},{file.parent.name}|x,{file.parts[-3]}" for file in images.glob("train/*/*/*")]
    Path("table.csv").write_text("\n".join(["path,label,labels,domain", *rows]))
    names = ("knn", "linear", "svm", "multilabel", "retrieval", "rankme", "geometry", "domain_probe")
    results = ssltk.evaluate(
        finished, ["data.train=table.csv", *(f"evaluators.{x}.layers=['layer1', 'features']" for x in names)]
    )
    for name in names:
        assert results[name]["layers"].keys() == {"layer1", "features"}
        scores = results[name]["layers"]["layer1"]
        assert scores["domains"].keys() == scores["untrained"]["domains"].keys() == {"day", "night"}


def test_partly_labelled_data_a_lone_image_and_a_large_k(finished, images):
    shutil.copytree(images / "val" / "day", "partly")
    Path("partly/lone").mkdir()
    for name in ("loose.png", "lone/one.png"):
        photo().save(f"partly/{name}")
    results = ssltk.evaluate(
        finished,
        [
            "data.train=partly",
            f"data.val={images}/val/night",
            "evaluators.knn.k=500",
            "evaluators.svm={}",
            "evaluators.linear={}",
        ],
    )
    assert results["knn"]["settings"]["k"] == results["knn"]["settings"]["train_images"] == 19
    assert "1 images have no label" in " ".join(results["verdict"]["notes"])


def test_an_exported_folder_is_scored_like_any_timm_model(finished, images):
    results = ssltk.evaluate(
        finished / "encoder", [f"data.train={images}/train", f"data.val={images}/val", "evaluators.knn.k=5"]
    )
    assert results["knn"]["top1"] == json.loads((finished / "results.json").read_text())["knn"]["top1"]
    assert "untrained" not in results["knn"]


def test_compare_groups_seeds_and_lists_what_differs(train, capsys):
    scores = [100 * train(f"train.seed={seed}", f"output=s{seed}")["knn"]["top1"] for seed in (0, 1)]
    train("optimizer.lr=0.5", "output=<b>fast")
    capsys.readouterr()
    assert command("compare", "s0", "s1", "<b>fast") == 0
    printed = capsys.readouterr().out
    assert f"{np.mean(scores):.1f} ± {np.std(scores, ddof=1):.1f}" in printed
    assert [line.split() for line in printed.splitlines() if "." in line.split()[0]] == [
        ["optimizer.lr", "0.003", "0.5"]
    ]
    assert "&lt;b&gt;fast" in Path("comparison.html").read_text()
