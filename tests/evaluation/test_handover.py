"""What a run hands back, what its training is credited with, and what its encoders know."""

import copy
import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from collection import given_step

import ssltk
from ssltk import Context, Features, UserError
from ssltk.contracts.batch import Batch
from ssltk.data.bands import Bands
from ssltk.data.sources import open_source
from ssltk.data.units import check_units
from ssltk.evaluators.classifier import Classifier
from ssltk.evaluators.knn import Knn
from ssltk.heads.distill import Distill, Teacher
from ssltk.inference.card import Card, load_encoder
from ssltk.inference.model import Model
from ssltk.tasks.whitening import fit_whitening

QUICK = {"encoder.size": 8, "views.size": 8, "train.steps": 4, "train.threads": 1, "evaluation.report": False}


def patterns(count, contrast, nuisance=0):
    """A pattern for each of three classes under noise, and two strong directions that say nothing of the class."""
    random, labels = np.random.default_rng(0), np.arange(count) % 3
    images = 128 + random.normal(0, contrast, (3, 192))[labels] + random.normal(0, 30, (count, 192))
    images += random.normal(0, nuisance, (count, 2)) @ random.normal(0, 1, (2, 192))
    return images.clip(0, 255).astype(np.uint8).reshape(count, 8, 8, 3), labels


def download():
    torch.manual_seed(0)
    return timm.create_model("test_vit", img_size=8, patch_size=8, depth=2, class_token=False, global_pool="avg")


def test_whitening_is_not_credited_to_training_and_no_model_runs_twice(monkeypatch):
    seen, call, images = [], Model.__call__, patterns(240, 12, nuisance=40)
    monkeypatch.setattr(Model, "__call__", lambda model, x, *more: (seen.append(len(x)), call(model, x, *more))[1])
    changes = {"data.train": images, "encoder.model": download(), "optimizer.lr": 1e-12, "output": "run"}
    changes |= {"evaluators.classifier": False, "evaluation.keep_best": False, "evaluation.report": True}
    results = ssltk.train("adapt", QUICK | changes | {"views.size": 16})
    assert results["knn"]["interval"][0] > 0  # The whitening does help.
    assert (results["verdict"]["outcome"], results["verdict"]["against"]) == ("unclear", "control")
    features = ssltk.embed("run", images[0]).features
    assert sum(seen) <= 2 * 240
    with torch.no_grad():
        computed = load_encoder("run")(torch.from_numpy(images[0]).permute(0, 3, 1, 2) / 255)["features"]
    np.testing.assert_allclose(features, computed, atol=0.02)

    page = Path("run/report.html").read_text()
    assert "images at 16 px" in page and "scored at 8 px" in page
    assert all(f"<b>{name}</b>: " in page for name in ("rankme", "spread", "anchor"))
    shutil.rmtree("run/control")  # As 0.2.0 left its runs.
    del results["verdict"]["control"]
    Path("run/results.json").write_text(json.dumps(results))
    assert ssltk.evaluate("run", {"data.train": images})["verdict"]["outcome"] == "unclear"


def test_adapt_hands_back_its_download_if_training_harms_it():
    images = patterns(120, 14)
    changes = {"data.train": images, "encoder.model": download(), "optimizer.lr": 300.0, "encoder.freeze": False}
    verdict = (results := ssltk.train("adapt", QUICK | changes | {"output": "run"}))["verdict"]
    assert verdict["evaluator"] == "classifier" and verdict["choice"]["kept"] != "trained"
    assert verdict["summary"].startswith("Training did not help") and verdict["outcome"] == "unclear"
    assert results["classifier"]["top1"] >= results["classifier"]["untrained"]["top1"] - 0.01
    assert load_encoder("run").model.patch_embed.proj.weight.equal(download().patch_embed.proj.weight)


def test_a_pretrained_models_new_statistics_are_not_credited_to_training(train, finished):
    more = "encoder.freeze_norm=false", "optimizer.lr=1e-12", "train.steps=30", "views.size=24"
    train(f"encoder.model={finished}", "encoder.args={}", *more)
    trained, control, start = (load_encoder(f"run/{x}").model.bn1.running_var for x in ("encoder", "control", "start"))
    assert (trained - control).norm() < 0.3 * (trained - start).norm()


def test_the_classifier_is_the_one_that_predict_ships():
    (images, labels), model = patterns(150, 6), torch.nn.Sequential(torch.nn.BatchNorm2d(3), torch.nn.Flatten())
    small = {"views.size": 8}
    sets = {"data.train": (images[:30], labels[:30]), "data.val": (images[30:], labels[30:])}
    scores = ssltk.evaluate(model, small | sets | {"evaluators.classifier": {}, "evaluators.linear": False})
    found = ssltk.predict(model, sets["data.train"], images[30:], overrides=small)
    assert 0.5 < scores["classifier"]["top1"] < 1
    assert scores["classifier"]["top1"] == pytest.approx(np.mean(found.labels == labels[30:].astype(str)), abs=0.01)


def test_the_classifier_counts_a_class_that_it_never_saw_as_wrong():
    labels = torch.tensor([0, 2] * 6 + [0, 1, 2])
    images = Features(F.one_hot(labels) + 0.05 * torch.randn(15, 3), labels, -torch.ones(15), ("a", "b", "c"))
    scores = Classifier().score(images.take(torch.arange(12)), images.take(torch.arange(12, 15)))
    assert scores["predictions"][::2] == [0, 2] and scores["top1"] == pytest.approx(2 / 3)


def test_the_whitening_of_several_sources_brings_them_together():
    labels, domains = torch.arange(360) % 6, torch.arange(360) // 120
    features = torch.randn(6, 32)[labels] + 1.2 * torch.randn(360, 32) + 6 * torch.randn(3, 32)[domains]

    def across(vectors):
        images = Features(vectors, labels, domains, tuple("abcdef"), tuple("xyz"))
        return Knn(Context()).score(images, images)["across_domains"]

    apart, pooled = (
        F.linear(features, *fit_whitening(features, x)) for x in ([*map(str, domains.tolist())], [None] * 360)
    )
    assert across(apart) > max(0.9, across(pooled) + 0.01)


def counts(scale=1.0, dtype=np.uint16, images=24):
    values = np.random.default_rng(0).normal(1000, 150, (images, 16, 16, 4))
    values[np.arange(images), ..., np.arange(images) % 3] += 1500
    return (scale * values).astype(dtype), np.arange(images) % 3


@pytest.fixture(scope="module")
def banded(tiny, tmp_path_factory):
    """A run that trained on the labels of some counts, in three of their four bands."""
    folder = tmp_path_factory.mktemp("banded") / "run"
    data = {"data.train": counts(), "data.val": False, "data.channels": [3, 2, 1], "data.range": [0, 10_000]}
    ssltk.train(tiny, data | {"head.name": "supervised", "encoder.framing": "whole", "output": folder})
    return folder


def test_a_copied_encoder_hands_on_what_it_knows_and_a_file_beside_it_stays(tiny, banded):
    model = shutil.copytree(banded / "encoder", "model")
    changes = {"data.train": counts(), "data.val": False, "encoder.model": model, "encoder.args": {}, "output": "run"}
    ssltk.train(tiny, changes)
    Path("run/encoder/notes").mkdir()
    Path("run/encoder/notes/card.md").write_text("mine")
    ssltk.train(tiny, changes | {"train.steps": 5})
    assert Path("run/encoder/notes/card.md").read_text() == "mine"
    for name in ("start", "encoder"):
        card = Card(shutil.copytree(f"run/{name}", name))
        assert card.bands == Card(banded).bands and len(card.trained_labels) and card.build().framing == "whole"
        assert np.isin(Card(banded).trained_labels, card.trained_labels).all()


def test_other_units_are_refused_until_the_range_is_given(tiny, banded):
    reflectances = counts(1e-4, np.float32)
    with pytest.raises(UserError, match=r"data\.range: .*not in the units"):
        ssltk.predict(banded, counts(), reflectances[0])
    with pytest.raises(UserError, match=r"data\.range: .*not in the units"):
        ssltk.train(tiny, {"data.train": reflectances, "data.val": False, "encoder.model": banded, "encoder.args": {}})
    converted = ssltk.embed(banded, reflectances[0], overrides={"data.range": [0, 1]}).features
    np.testing.assert_allclose(converted, ssltk.embed(banded, counts()[0]).features, atol=0.01)


@pytest.mark.parametrize(
    ("scale", "dtype", "images", "refused"),
    [(1, np.float32, 24, False), (0.1, np.uint16, 2, False), (0.05, np.uint16, 24, True), (16, np.uint16, 1, True)],
    ids=["the same as floats", "two dark images", "all clipped", "sixteen bits for twelve"],
)
def test_units_are_told_from_a_dark_image(scale, dtype, images, refused):
    bands, source = (
        Bands(4, "uint16", (0, 1, 2, 3), ((500.0, 3000.0),) * 4),
        open_source(counts(scale, dtype, images)[0]),
    )
    with pytest.raises(UserError) if refused else nullcontext():
        check_units(bands, source)


def test_a_teacher_sees_its_own_bands_in_its_own_range(banded):
    def context(channels):
        bands = Bands(4, "uint16", channels, ((0.0, 5000.0),) * len(channels))
        return Context(channels=len(channels), bands=bands.as_json(), load_encoder=load_encoder)

    pixels = torch.rand(2, 4, 16, 16)
    expected = load_encoder(banded)(pixels[:, [3, 2, 1]] / 2)["features"]
    torch.testing.assert_close(Teacher(context((0, 1, 2, 3)), banded, None, None)(pixels), expected)
    with pytest.raises(UserError, match=r"bands \[3, 2, 1\], and the images are read as \[0, 1, 2\]"):
        Teacher(context((0, 1, 2)), banded, None, None)


def test_a_streamed_set_gives_the_student_the_targets_of_a_cached_one(finished):
    context = Context(views={"x1": 16}, layers={"features": (6,)}, load_encoder=load_encoder)
    cached, canvases = Distill(context, teacher=finished), torch.randint(256, (40, 3, 16, 16), dtype=torch.uint8)
    streamed = copy.deepcopy(cached)
    cached.prepare([Batch.of(canvases)])
    streamed.calibrate([Batch.of(canvases)])
    step = given_step(features={"x1": torch.randn(8, 6)}, views={"x1": ssltk.View(canvases[:8] / 255)})
    step.indices = torch.arange(8)
    torch.testing.assert_close(streamed(step), cached(step), atol=1e-3, rtol=0)
