import json
import shutil
from pathlib import Path

import pytest
from collection import PRELAX, metrics_of, photo, same_weights, write_collection
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ssltk
from ssltk import UserError
from ssltk.data.packer import pack


def test_a_run_fills_its_folder(train, capsys):
    results = train(*PRELAX)
    assert json.loads(Path("run/results.json").read_text()) == results
    assert {"top1", "untrained", "domains", "settings"} <= results["knn"].keys()
    assert results["knn"]["domains"].keys() == results["knn"]["untrained"]["domains"].keys() == {"day", "night"}
    assert sorted(file.name for file in Path("run/encoder").iterdir()) == [
        "config.json",
        "model.safetensors",
        "ssltk.json",
    ]
    lines = metrics_of("run")
    assert [line["step"] for line in lines] == [2, 4]
    for line in lines:
        terms = line["byol"] + 0.1 * (line["r2s"] + line["r3s"]) + 0.03 * line["augmentation_pl"]
        terms += 0.3 * line["rotation_pl"]
        assert line["loss"] == pytest.approx(terms, rel=1e-5)
        assert line["images_per_second"] > 0
    printed = capsys.readouterr().out
    assert "96 images, 3 classes (across 32, down 32, plain 32), 2 domains (day 48, night 48)" in printed
    assert "cpu, fp32, 1 thread" in printed
    assert "timm.create_model('local-dir:run/encoder', pretrained=True)" in printed


def test_training_learns(train):
    results = train("train.steps=80", "train.batch_size=16", "head.name=supervised", "views.augmentations.flip={}")
    assert results["knn"]["top1"] > 0.9 and results["knn"]["untrained"]["top1"] < 0.7
    assert results["verdict"]["outcome"] == "better"


def test_the_resolved_recipe_repeats_the_run_and_a_seed_changes_it(train):
    train(*PRELAX)
    ssltk.train("run/recipe.toml", ["output=again"])
    ssltk.train("run/recipe.toml", ["output=other", "train.seed=1"])
    assert same_weights("run", "again")
    assert not same_weights("run", "other")


def test_a_finished_run_is_printed_and_not_trained_again(train, capsys):
    results, written = train(), Path("run/metrics.jsonl").stat().st_mtime_ns
    assert train("train.log_every=1", "data.workers=3") == results
    assert Path("run/metrics.jsonl").stat().st_mtime_ns == written
    assert "is complete" in capsys.readouterr().out


def test_a_different_recipe_may_not_use_the_folder(train):
    train()
    with pytest.raises(UserError, match=r"optimizer.lr: 0.003 there, 0.5 here\n  train.seed: 0 there, 3 here"):
        train("optimizer.lr=0.5", "train.seed=3")


def test_somebody_elses_files_are_not_overwritten(train):
    Path("run/encoder").mkdir(parents=True)
    with pytest.raises(UserError, match="no run folder"):
        train()


def test_the_default_folder_has_a_hash_only_when_the_training_changes(tiny):
    def folder(*overrides):
        return Path(ssltk.train(tiny, overrides)["run"]["folder"]).name

    assert folder() == folder("train.log_every=1", "train.seed=0") == "tiny"
    assert folder("train.seed=1") == folder("train.seed=1", "train.log_every=1") != folder("train.seed=2")
    assert folder("views.augmentations.flip=false") != folder("views.augmentations.crop=false")


def test_without_val_every_image_is_scored_in_one_of_five_folds(train):
    settings = train("data.val=false")["knn"]["settings"]
    assert (settings["train_images"], settings["val_images"], settings["folds"]) == (76, 96, 5)


def test_without_labels_the_label_free_evaluators_give_the_verdict(train, capsys):
    results = train("data.layout=flat", "evaluators.rankme={}", "evaluators.geometry={}")
    assert "knn" not in results
    assert results["rankme"]["rank"] > 1
    assert "knn is skipped: it needs labels" in capsys.readouterr().out
    assert "have not collapsed" in results["verdict"]["summary"]


def test_five_images_train_with_a_smaller_batch_and_one_is_refused(train, capsys):
    Path("few").mkdir()
    photo().save("few/0.png")
    with pytest.raises(UserError, match="at least two images"):
        train("data.train=few")
    for index in range(1, 5):
        photo(seed=index).save(f"few/{index}.png")
    assert train("data.train=few", "train.epochs=0.1", "evaluation.report=true")["run"]["steps"] == 1
    assert "the batch size is 5, not 8: there are only 5 images" in capsys.readouterr().out


@pytest.mark.parametrize("cache", ["true", "false"])
def test_a_corrupt_image_is_skipped_and_named_until_there_are_too_many(train, images, cache):
    shutil.copytree(images / "train", "messy")
    Path("messy/day/down/3.png").write_bytes(b"not a picture")
    assert train("data.train=messy", f"data.cache={cache}", "train.epochs=1")["run"]["skipped_images"] == 1
    assert json.loads(Path("run/skipped.jsonl").read_text())["name"].endswith("day/down/3.png")
    for file in Path("messy/day/down").iterdir():
        file.write_bytes(file.read_bytes()[:60])
    with pytest.raises(UserError, match=r"cannot be read.*data.max_skipped"):
        train("data.train=messy", f"data.cache={cache}", "train.epochs=1", "output=second")
    assert "day/down" in Path("second/skipped.jsonl").read_text()


def test_packed_shards_stream_through_workers_in_balanced_batches(train, images):
    pack(str(images / "train"), Path("shards"), shard_images=40)
    options = [
        "data.cache=false",
        "data.workers=2",
        "data.balance_domains=true",
        "train.batch_size=9",
        "train.epochs=1",
    ]
    results = train("data.train=shards", f"data.val={images}/val", "constraints.mutual_information={}", *options)
    assert (results["run"]["batch_size"], results["run"]["steps"]) == (8, 12)
    assert results["knn"]["settings"]["train_images"] == 96


def test_val_may_have_a_class_and_a_domain_that_train_lacks(train):
    write_collection(Path("val"), 2, 5, domains=("day", "dusk"), classes=("across", "novel"))
    results = train("data.val=val", "evaluators.svm={}", "evaluators.domain_probe={}", "evaluators.linear={}")
    assert results["knn"]["top1"] <= 0.5
    assert results["knn"]["domains"].keys() == {"day", "dusk"}
    assert results["svm"]["domains"].keys() == {"day"}
    notes = " ".join(results["verdict"]["notes"])
    assert "class novel" in notes
    assert "svm: the domain 'dusk' is left out" in notes


def test_transfer_scores_another_set(train, images):
    results = train("data.layout=flat", f"evaluation.train={images}/val/day", f"evaluation.val={images}/val/night")
    assert results["knn"]["settings"]["train_images"] == results["knn"]["settings"]["val_images"] == 18


def test_watching_a_run_does_not_change_it(train):
    dropout = ["encoder.args.drop_rate=0.3", "train.steps=6"]
    train(*dropout)
    results = train(*dropout, "evaluation.every=3", "train.profile=true", "output=watched")
    assert same_weights("run", "watched")
    assert [line["step"] for line in metrics_of("watched") if {"monitor/knn", "monitor/spread"} <= line.keys()] == [
        3,
        6,
    ]
    assert {"data", "views", "encoder", "byol", "optimiser"} <= results["run"]["profile"].keys()
    assert sum(results["run"]["profile"].values()) == pytest.approx(1)


def test_tensorboard_gets_the_metrics(train):
    train('train.trackers=["tensorboard"]')
    events = EventAccumulator("run/trackers/run").Reload().Scalars("loss")
    assert [(x.step, x.value) for x in events] == [(x["step"], pytest.approx(x["loss"])) for x in metrics_of("run")]


def test_a_collapsed_encoder_is_called_collapsed(train, capsys):
    Path("squash.py").write_text(
        "import ssltk\n"
        "class Squash(ssltk.Head):\n"
        "    def forward(self, step): return (step.features('x1') - 1).square().mean()\n"
        "@ssltk.hookimpl\n"
        "def ssltk_heads(): return {'squash': Squash}\n"
    )
    results = train(
        "plugins=squash.py", "head.name=squash", "train.steps=80", "optimizer.lr=0.1", "optimizer.weight_decay=1"
    )
    assert results["verdict"]["collapsed"]
    assert "The encoder has collapsed" in capsys.readouterr().out
