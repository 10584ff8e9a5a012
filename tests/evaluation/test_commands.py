"""eval and compare."""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from collection import photo
from safetensors.torch import load_file, save_file

import ssltk
from ssltk import UserError
from ssltk.cli import main
from ssltk.evaluation.results import announce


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
    assert counts == [[76, 96], [18, 48]]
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


@pytest.mark.parametrize("content", ['{"mine": 1}', "[1, 2]", "not json", '{"format": 1, "verdict": "guilty"}'])
def test_eval_overwrites_only_its_own_output(finished, content):
    Path("annotations.json").write_text(content)
    with pytest.raises(UserError, match="this command did not write it"):
        ssltk.evaluate(finished, ["output=annotations.json"])
    assert Path("annotations.json").read_text() == content


def test_eval_writes_over_its_earlier_output_and_not_over_a_copy_of_a_runs(finished):
    for k in (1, 2):
        ssltk.evaluate(finished, ["output=scores.json", f"evaluators.knn.k={k}"])
    assert json.loads(Path("scores.json").read_text())["knn"]["settings"]["k"] == 2
    shutil.copy(finished / "results.json", "kept.json")
    with pytest.raises(UserError, match="did not write it"):
        ssltk.evaluate(finished, ["output=kept.json"])


def changed_copy(run, name, change):
    shutil.copytree(run, name)
    results = json.loads((run / "results.json").read_text())
    change(results)
    Path(name, "results.json").write_text(json.dumps(results))


def row(printed, label):
    return next(line.removeprefix(label).split() for line in printed.splitlines() if line.startswith(f"{label}  "))


def test_compare_overwrites_only_its_own_page(finished):
    assert command("compare", finished) == command("compare", finished) == 0
    Path("comparison.html").write_text("<title>Comparison · ssltk</title> by hand")
    assert command("compare", finished) != 0
    assert "by hand" in Path("comparison.html").read_text()


def test_compare_tells_plugin_code_from_seeds(finished, capsys):
    for name, digest in (("a", "1" * 64), ("b", "1" * 64), ("c", "2" * 64)):
        changed_copy(finished, name, lambda results, digest=digest: results["run"].update(plugins={"mine.py": digest}))
    assert command("compare", "a", "b", "c") == 0
    printed = capsys.readouterr().out
    assert row(printed, "runs") == ["2", "1"] and row(printed, "plugin mine.py") == ["1" * 10, "2" * 10]
    assert "different images" not in printed


@pytest.mark.parametrize("change", [{"images": 7, "scored": None}, {"scored": "others"}])
def test_compare_says_when_runs_were_scored_on_different_images(finished, capsys, change):
    changed_copy(finished, "other", lambda results: results["verdict"].update(change))
    assert command("compare", finished, "other") == 0
    assert "scored on different images" in capsys.readouterr().out
    assert "scored on different images" in Path("comparison.html").read_text()


def test_results_of_format_1_are_printed_and_compared_without_their_password(finished, capsys):
    knn = {"top1": 0.5, "domains": {}, "settings": {"val_images": 8}, "untrained": {"top1": 0.25, "domains": {}}}
    verdict = {"summary": "The encoder is better.", "collapsed": False, "worse": False, "spread": 0.5, "notes": []}
    old = {"format": 1, "knn": knn, "verdict": verdict, "run": {"size": 16}}
    announce(old)
    assert "top1 50.0% (start 25.0%)" in capsys.readouterr().out
    shutil.copytree(finished, "old")
    Path("old/results.json").write_text(json.dumps(old))
    recipe = tomllib.loads(Path("old/recipe.toml").read_text())
    recipe["data"]["train"] = "http://user:hunter2@localhost/a.tar"
    Path("old/recipe.toml").write_text(tomli_w.dumps(recipe))
    assert command("compare", finished, "old") == 0
    printed = capsys.readouterr().out
    assert row(printed, "images scored") == ["36", "8"] and "localhost/a.tar" in printed
    assert "hunter2" not in printed + Path("comparison.html").read_text()


def test_eval_fits_the_batch_norm_of_a_start_that_was_stored_without(finished, images):
    shutil.copytree(finished, "old")
    weights = load_file("old/start/model.safetensors")
    for name, value in weights.items():
        if "running_" in name or "num_batches" in name:
            value.fill_("running_var" in name)
    save_file(weights, "old/start/model.safetensors")
    unfitted = ssltk.evaluate("old/start", [f"data.{part}={images / part}" for part in ("train", "val")])["rankme"]
    old, new = (ssltk.evaluate(run, ["evaluators.rankme={}"])["rankme"]["untrained"] for run in ("old", finished))
    assert abs(old["rank"] - new["rank"]) < abs(unfitted["rank"] - new["rank"]) / 2
