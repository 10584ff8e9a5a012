"""Every command and evaluator runs on the stand-in GPU, and gives what it gives on the CPU."""

import numpy as np
import onnxruntime
import pytest
from collection import metrics_of
from marked import SMALL, fit_briefly, save, write_scenes
from PIL import Image
from torch.utils._pytree import tree_leaves

import ssltk
from ssltk.registry import Registry
from ssltk.testing import stand_in_gpu
from ssltk.training import outcome

EVALUATORS = [x.name for x in Registry().entries if x.kind == "evaluator" and not x.third_party]
# Each takes a finished run and the folder with train/ and val/, and gives numbers. A new command adds a line.
COMMANDS = {
    "audit": lambda run, images: len(ssltk.audit(run, [images / "val", images / "val"]).groups) > 20,
    "embed": lambda run, images: ssltk.embed(run, images / "val").features,
    "load": lambda run, images: ssltk.load(run).patches(images / "val").features,
    "neighbours": lambda run, images: [x.cosine for x in ssltk.neighbours(run, images / "val", [query(images)])[0]],
    "predict": lambda run, images: ssltk.predict(run, images / "train", images / "val").confidences.mean(),
    "segment": lambda run, images: segmented(run),
    "anomalies": lambda run, images: ssltk.anomalies(run, *halves(images), overrides=SMALL).scores,
    "select": lambda run, images: len(ssltk.select(run, images / "val", count=3)),
    "export": lambda run, images: run_onnx(ssltk.export(run, "model.onnx")),
}


def query(images):
    return images / "train" / "day" / "down" / "0.png"


def halves(images):
    return images / "val" / "day", images / "val" / "night" / "down"


def segmented(run):
    with pytest.MonkeyPatch.context() as patch:
        fit_briefly(patch)
        found = ssltk.segment(run, write_scenes("few", range(2)), "few", overrides=SMALL)
    return [found.miou, np.mean(found.masks)]


def run_onnx(file):
    pixels = np.random.default_rng(0).random((2, 3, 16, 16), np.float32)
    return onnxruntime.InferenceSession(file).run(["features"], {"pixels": pixels})[0]


def numbers_in(scores):
    return [x for x in tree_leaves(scores) if isinstance(x, float)]


def on_both(job, tmp_path, monkeypatch):
    """Each has a cache of its own, or the second would compute nothing."""
    with stand_in_gpu() as card:
        there = job()
    monkeypatch.setenv("SSLTK_CACHE", str(tmp_path / "other"))
    assert card.peak > 0
    return there, job()


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_a_command(command, finished, images, tmp_path, monkeypatch):
    there, here = on_both(lambda: command(finished, images), tmp_path, monkeypatch)
    np.testing.assert_allclose(there, here, rtol=0.02, atol=0.02)


@pytest.fixture(scope="module")
def scores(finished, images, tmp_path_factory):
    """Of all the evaluators at once, so that the features are extracted once."""
    table = tmp_path_factory.mktemp("table") / "table.csv"
    rows = [f"{file},{file.parent.name},{file.parent.name}|x,{file.parts[-3]}" for file in images.glob("train/*/*/*")]
    save(mask := table.with_name("mask.png"), np.tri(*Image.open(query(images)).size[::-1], dtype=np.uint8))
    rows = [f"{row},{'' if number % 32 else mask}" for number, row in enumerate(sorted(rows))]
    table.write_text("\n".join(["path,label,labels,domain,mask", *rows]))
    tables = [f"data.train={table}", *(f"evaluators.{name}={{}}" for name in EVALUATORS)]
    tables.append("train.precision=fp32")  # Rounding could join two more images, and so change the folds.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SSLTK_CACHE", str(tmp_path_factory.mktemp("cache")))
        fit_briefly(patch)
        return on_both(lambda: ssltk.evaluate(finished / "encoder", tables), tmp_path_factory.mktemp("cache"), patch)


@pytest.mark.parametrize("name", EVALUATORS)
def test_an_evaluator(scores, name):
    there, here = (numbers_in(results[name]) for results in scores)
    assert there and there == pytest.approx(here, abs=0.03)


def test_a_run_is_replayed_from_a_stream_with_drop_path_and_frees_its_graph_before_scoring(card, train, monkeypatch):
    graphs, finish = [], outcome.finish
    monkeypatch.setattr(outcome, "finish", lambda run: (graphs.append(len(card.graphs)), finish(run))[1])
    options = ["train.steps=5", "encoder.args.drop_path_rate=0.3", "data.cache=false", "data.workers=0"]
    options += ["views.augmentations={crop = {}}"]
    train(*options, "train.replay=false", "output=plain")
    train(*options, "evaluation.every=4", "evaluation.report=true")
    assert (card.recordings, card.replays, graphs) == (1, 4, [0, 0])
    assert [x["loss"] for x in metrics_of("run")] == pytest.approx([x["loss"] for x in metrics_of("plain")], rel=1e-3)
