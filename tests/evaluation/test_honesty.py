"""Runs whose scores would be inflated, or whose verdict would be wrong, by a careless evaluation."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from collection import metrics_of
from PIL import Image
from safetensors.torch import load_file

import ssltk
from ssltk import UserError
from ssltk.evaluation.start import fit_norms

NEAREST = "evaluators.knn.k=1"
SPY = """
import ssltk
class Spy(ssltk.Constraint):
    def forward(self, step):
        pairs = zip(step.indices.tolist(), step.labels.tolist()) if step.indices is not None else ()
        print(*(row for row, label in pairs if label >= 0), file=open("seen.txt", "a"))
        return 0 * step.features("x1").sum()
@ssltk.hookimpl
def ssltk_constraints():
    return {"spy": Spy}
"""


def unlearnable(root, numbers, suffix="png", labelled=True):
    """The labels say nothing of the images, so an honest score is near a third."""
    for number in numbers:
        folder = Path(root, f"kind{number % 3}" if labelled else "")
        folder.mkdir(parents=True, exist_ok=True)
        coarse = np.random.default_rng(number).integers(0, 256, (7, 7, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize((20, 20)).save(folder / f"{number}.{suffix}")
    return root


def notes_of(results):
    return " | ".join(results["verdict"]["notes"])


@pytest.mark.parametrize("steps", [3, 40])
def test_a_run_that_learns_nothing_is_not_called_better_or_worse(train, steps):
    sample = ["data.train=sample:fashion/val", "evaluation.max_images=1000", "train.batch_size=32"]
    results = train(*sample, "optimizer.lr=1e-12", f"train.steps={steps}")
    low, high = results["verdict"]["interval"]
    assert results["verdict"]["outcome"] == "unclear" and -0.06 < low < 0 < high < 0.06
    assert load_file("run/start/model.safetensors")["bn1.running_mean"].abs().max() > 0


@pytest.mark.parametrize("steps", [2, 100])
def test_a_fitted_start_has_the_statistics_that_training_would_give_it(steps):
    start, trained = (torch.nn.Sequential(torch.nn.BatchNorm1d(4)) for _ in range(2))
    batch = 3 * torch.randn(50, 4) + 2
    for _ in range(steps):
        trained(batch)
    assert fit_norms(start, trained, [batch] * 3)
    for name in ("running_mean", "running_var"):
        torch.testing.assert_close(getattr(start[0], name), getattr(trained[0], name))


def test_a_few_labels_among_many_images_are_all_scored(train):
    unlearnable(unlearnable("photos", range(30)), range(30, 230), labelled=False)
    results = train("data.train=photos", "evaluation.max_images=50")
    assert results["verdict"]["images"] == sum(x["images"] for x in results["knn"]["classes"].values()) == 30
    assert "The encoder trained on them, without their labels" in notes_of(results)


@pytest.mark.parametrize("suffix", ["png", "bmp"])
def test_val_inside_train_does_not_inflate_the_score_even_in_another_format(train, suffix):
    results = train(
        f"data.train={unlearnable('all', range(120))}", f"data.val={unlearnable('val', range(45), suffix)}", NEAREST
    )
    assert results["knn"]["top1"] < 0.6 and results["verdict"]["images"] == 45
    assert "45 images are in both" in notes_of(results)


def test_copies_inflate_neither_the_score_nor_the_monitors(train):
    for file in list(Path(unlearnable("photos", range(90))).glob("*/*.png")):
        shutil.copy(file, file.with_stem(f"{file.stem} (1)"))
    results = train("data.train=photos", NEAREST, "evaluation.every=4")
    assert results["knn"]["top1"] < 0.55 and results["verdict"]["images"] == 90
    assert metrics_of("run")[-1]["monitor/knn"] < 0.55
    assert "90 exact copies" in notes_of(results)


@pytest.mark.parametrize("val", ["link", "['copy']"])
def test_the_training_set_under_another_name_is_no_val(train, images, val):
    Path("link").symlink_to(images / "train")
    shutil.copytree(images / "train", "copy")
    with pytest.raises(UserError, match=r"data\.val: this is the training set of 96 images too"):
        train(f"data.val={val}")


def test_without_val_a_fifth_of_each_class_is_hidden_from_every_term_and_scored(train):
    Path("spy.py").write_text(SPY)
    terms = ["constraints.supervised={}", "plugins=spy.py", "constraints.spy={}"]
    results = train(f"data.train={unlearnable('photos', range(60))}", *terms, "train.epochs=3")
    assert len(set(Path("seen.txt").read_text().split())) == 48
    assert [x["images"] for x in results["knn"]["classes"].values()] == [4, 4, 4]
    assert ssltk.evaluate("run")["knn"] == results["knn"]


def test_the_labels_of_a_val_inside_train_are_hidden_from_training(train, capsys):
    sets = f"data.train={unlearnable('all', range(60))}", f"data.val={unlearnable('val', range(15))}"
    assert train(*sets, "head.name=supervised")["verdict"]["images"] == 15
    assert "the labels of 15 images are hidden" in capsys.readouterr().out


@pytest.fixture(scope="module")
def supervised(tiny, tmp_path_factory):
    """A run that trained on the labels of the images 0 to 59."""
    root = tmp_path_factory.mktemp("supervised")
    sets = {
        f"data.{name}": str(unlearnable(root / name, x)) for name, x in (("train", range(60)), ("val", range(60, 75)))
    }
    ssltk.train(tiny, {**sets, "head.name": "supervised", "output": root / "run"})
    return root / "run"


@pytest.mark.parametrize(
    ("model", "key", "suffix", "more"),
    [
        ("", "data.train", "png", ["views.size=24"]),
        ("", "evaluation.train", "bmp", []),
        ("encoder", "data.train", "png", []),
    ],
)
def test_eval_never_scores_an_image_whose_label_was_trained_on(supervised, model, key, suffix, more):
    results = ssltk.evaluate(supervised / model, [f"{key}={unlearnable('mixed', range(30, 84), suffix)}", *more])
    assert results["verdict"]["images"] == 24
    assert "30 images are not scored" in notes_of(results)


def test_eval_refuses_a_set_whose_labels_were_all_trained_on_in_either_format(supervised):
    shutil.copytree(supervised, "old", ignore=shutil.ignore_patterns("labelled.npy"))
    for run in (supervised, "old"):
        with pytest.raises(UserError, match="the labels of all 30 images were trained on"):
            ssltk.evaluate(run, [f"data.train={unlearnable('known', range(30))}"])


@pytest.mark.parametrize("use", ["encoder.model=local-dir:{}/encoder", "evaluation.baselines=['{}']"])
def test_the_labels_that_a_start_or_a_baseline_trained_on_are_not_scored(train, supervised, use):
    results = train(f"data.train={unlearnable('mixed', range(30, 84))}", use.format(supervised))
    assert results["verdict"]["images"] == 24


def test_a_pretrained_start_and_a_baseline_are_scored_at_their_own_size(train, finished, capsys):
    alone = json.loads((finished / "results.json").read_text())["knn"]
    results = train(
        f"encoder.model=local-dir:{finished}/encoder", "views.size=32", f"evaluation.baselines=['{finished}']"
    )
    baseline = results["baselines"][str(finished)]["knn"]
    assert results["knn"]["untrained"]["classes"] == baseline["classes"] == alone["classes"]
    scores = {"start": alone, "control": results["knn"]["control"], "trained": results["knn"]}
    assert results["verdict"]["best"] == max(scores, key=lambda name: scores[name]["top1"])
    assert results["verdict"]["control"] == {"size": 32, "whitened": False}
    printed = capsys.readouterr().out
    assert "untrained" not in printed and "pretrained at 16 px" in printed and "\nbest " in printed


def test_a_baseline_that_cannot_be_had_is_named_before_training(train):
    with pytest.raises(UserError, match=r"evaluation\.baselines: .*resnet188"):
        train("evaluation.baselines=['resnet188']")
    assert not list(Path().iterdir())


def test_evaluations_layout_and_datas_val_are_not_ignored(train, images):
    assert train("data.layout=flat", "evaluation.layout=domain/class")["verdict"]["images"] == 36
    settings = train(f"evaluation.train={images}/train/day", "output=transfer")["knn"]["settings"]
    assert (settings["train_images"], settings["val_images"]) == (48, 36)


def test_a_val_that_shares_no_class_is_refused_unless_it_was_meant_for_another_set(train, capsys):
    with pytest.raises(UserError, match=r"data\.val: its classes \(kind0, kind1, kind2\).*no name in common"):
        train(f"data.val={unlearnable('other', range(30))}")
    assert train("evaluation.train=other")["verdict"]["images"] == 30
    assert "data.val does not suit evaluation.train" in capsys.readouterr().out


def test_a_set_with_domains_is_scored_across_them_unasked(finished, images):
    shutil.copytree(images / "val", "uneven", ignore=lambda folder, _: ["0.png"] if "night" in folder else [])
    results = ssltk.evaluate(finished, ["data.train=uneven"])
    across = [part["across_domains"] for part in results["knn"]["domains"].values()]
    assert results["knn"]["across_domains"] == pytest.approx(np.mean(across))
    assert {"top1", "chance", "information"} <= results["domain_probe"].keys()
    assert "domain_probe" not in ssltk.evaluate(finished, ["evaluators.domain_probe=false"])


def test_aligning_stores_each_domains_mean_and_scores_what_embed_gives(train, images):
    results = train("data.align_domains=true", NEAREST)
    keys, raw = ssltk.embed("run", images / "train", overrides=["data.align_domains=false"])
    means = json.loads(Path("run/encoder/ssltk.json").read_text())["extras"]["domain_means"]
    units = raw / np.linalg.norm(raw, axis=1, keepdims=True)
    for name in ("day", "night"):
        np.testing.assert_allclose(means[name], units[np.char.startswith(keys, name)].mean(0), atol=1e-5)
    (bank_keys, bank), (keys, queries) = (ssltk.embed("run", images / part) for part in ("train", "val"))
    nearest = bank_keys[(queries @ (bank / np.linalg.norm(bank, axis=1, keepdims=True)).T).argmax(1)]
    right = [ours.split("/")[1] == theirs.split("/")[1] for ours, theirs in zip(keys, nearest, strict=True)]
    assert results["knn"]["top1"] == pytest.approx(np.mean(right))


def test_aligning_needs_domains_and_names_those_that_it_cannot_trust(train, images):
    with pytest.raises(UserError, match=r"data\.align_domains: .* has no domains"):
        train("data.align_domains=true", f"data.train={images}/train/day")
    shutil.copytree(images / "train", "uneven")
    unlearnable("uneven/dusk", range(6))
    notes = notes_of(train("data.align_domains=true", "data.train=uneven"))
    assert "'dusk' has too few images (6)" in notes and "'dusk' has classes that the others lack (kind0" in notes


def test_bands_are_scored_and_drawn(train):
    rng = np.random.default_rng(0)
    labels = np.arange(40) % 2
    pixels = rng.normal(size=(40, 16, 16, 6)).astype(np.float32)
    pixels[..., 5] += 12 * labels[:, None, None]  # Only the last band tells the classes apart.
    np.savez("bands.npz", images=pixels, labels=labels)
    assert train("data.train=bands.npz", "evaluation.report=true")["knn"]["top1"] > 0.9
    assert "data:image/jpeg" in Path("run/report.html").read_text()
