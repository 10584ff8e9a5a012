import json
import re
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import onnxruntime
import pytest
import torch
from collection import ROOT, patterns, photo
from PIL import Image
from torch import nn

import ssltk
from ssltk import UserError
from ssltk.data.bands import Bands
from ssltk.data.records import Record
from ssltk.inference.framing import Framing


def test_onnx_gives_the_features_of_embed_and_the_confidences_of_predict(aligned, images, command):
    Path("new/night").mkdir(parents=True)
    for index, file in enumerate(sorted(images.glob("val/night/*/*"))[::3]):
        Image.open(file).resize((16, 16)).save(f"new/night/{index}.png")
    assert (
        command("export", aligned, "model.onnx", "--labelled", images / "train", "--source", "new", "--domain", "night")
        == 0
    )
    session = onnxruntime.InferenceSession("model.onnx")
    assert [(x.name, x.shape) for x in session.get_inputs()] == [("pixels", ["batch", 3, 16, 16])]
    keys, expected = ssltk.embed(aligned, "new")
    pixels = np.stack([np.asarray(Image.open(f"new/{key}"), np.float32).transpose(2, 0, 1) / 255 for key in keys])
    features, probabilities = session.run(["features", "probabilities"], {"pixels": pixels})
    np.testing.assert_allclose(features, expected, atol=1e-4)
    classes = np.array(json.loads(session.get_modelmeta().custom_metadata_map["classes"]))
    prediction = ssltk.predict(aligned, images / "train", "new", overrides=["train.precision=fp32"])
    assert classes[probabilities.argmax(1)].tolist() == prediction.labels.tolist()
    np.testing.assert_allclose(probabilities.max(1), prediction.confidences, atol=1e-3)
    assert sys.prefix.encode() not in Path("model.onnx").read_bytes()
    with pytest.raises(UserError, match="Did you mean 'night'"):  # And so the file is known for its own.
        ssltk.export(aligned, "model.onnx", domain="nigth")


def test_a_model_that_onnx_cannot_hold_is_refused_in_one_message(pixels, monkeypatch, capfd):
    monkeypatch.setattr(type(pixels), "forward", lambda self, x: x.mean((2, 3)) * (2 if x.sum() > 100 else 1))
    with pytest.raises(UserError, match=r"ONNX cannot hold this model \(its code branches on the values.*distill"):
        ssltk.export(pixels, "model.onnx")
    assert capfd.readouterr() == ("", "")
    monkeypatch.setattr(sys.modules["ssltk.commands.deployments.onnx_file"], "MOST_BYTES", 100)
    with pytest.raises(UserError, match="an ONNX file holds 2"):
        ssltk.export(pixels, "model.onnx")
    assert not any(Path().iterdir())


def test_an_export_that_gives_other_features_is_not_written(pixels, monkeypatch):
    monkeypatch.setattr(type(pixels), "forward", lambda self, x: x.mean((2, 3)) + torch.compiler.is_exporting())
    with pytest.raises(UserError, match="gives other features"):
        ssltk.export(pixels, "model.onnx")
    assert not any(Path().iterdir())


def test_another_file_is_kept_and_a_missing_extra_is_named(pixels, monkeypatch):
    Path("mine.onnx").write_bytes(b"\x08\x0a\x12\x07pytorch")
    with pytest.raises(UserError, match="did not write it"):
        ssltk.export(pixels, "mine.onnx")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(UserError, match=r"needs onnxscript.*pip install .*\[onnx\]"):
        ssltk.export(pixels, "model.onnx")


class Tokens(nn.Module):
    """Each pixel is a token, and one channel is a thousand times as large as the others, as in DINOv2."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 256), nn.Linear(256, 256)
        self.first.weight.data[0] *= 1000
        self.second.weight.data[:, 0] /= 1000

    def forward(self, pixels):
        return self.second(self.first(pixels.flatten(2).mT).relu())[:, ::9].flatten(1)[:, ::16]


@pytest.mark.libraries
def test_int8_keeps_the_answers_of_a_model_with_outliers(capsys):
    truth, small = np.arange(30) % 3, {"views.size": 8}
    file = ssltk.export(Tokens(), "model.onnx", (patterns(truth), truth), int8=True, overrides=small)
    assert "0.0% of the answers, on 30 images, with 0 of 2 layers in float32" in capsys.readouterr().out
    assert b"MatMulInteger" in file.read_bytes()
    metadata = onnxruntime.InferenceSession(file).get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == ["0", "1", "2"]
    with pytest.raises(UserError, match="checked on your own images"):
        ssltk.export(Tokens(), "other.onnx", int8=True)


def test_int8_is_refused_if_it_changes_the_answers():
    module = nn.Sequential(nn.Conv2d(3, 32, 2, 2), nn.ReLU(), nn.Conv2d(32, 64, 4))
    with pytest.raises(UserError, match=r"int8 changes .* of the answers"):
        ssltk.export(module, "model.onnx", coin_tosses(), int8=True, overrides={"views.size": 8})
    assert not Path("model.onnx").exists()


def coin_tosses():
    """Images that differ by less than eight bits can tell."""
    return np.random.default_rng(0).integers(200, 203, (100, 8, 8, 3), np.uint8), np.arange(100) % 2


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("frame", [(16, 16), (16, 24)])
def test_the_tutorials_snippet_frames_as_the_model_does(mode, frame, monkeypatch):
    [snippet] = re.findall(r"```python\n(import json.*?)```", (ROOT / "docs/tutorial.md").read_text("utf-8"), re.S)
    framing, session = Framing(*frame, 0.875, mode, "bilinear", 2.0), Mock()
    session.get_modelmeta().custom_metadata_map = {"classes": '["a"]', "framing": json.dumps(framing.as_json())}
    session.get_inputs.return_value, session.run.return_value = [Mock(shape=["batch", 3, *frame])], [np.ones(1)]
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda file: session)
    Path("photos").mkdir()
    for size in [(40, 40), (53, 37), (30, 47), (96, 32)]:
        photo().resize(size).save("photos/0003.jpg")
        names = {}
        exec(snippet, names)
        np.testing.assert_allclose(names["pixels"][0], framing(Image.open("photos/0003.jpg"))[0] / 255, atol=0.01)


def test_the_snippet_for_bands_gives_one_band_three_times():
    [snippet] = re.findall(r"```text\n(low, high.*?)```", (ROOT / "docs/images.md").read_text("utf-8"), re.S)
    bands, values = Bands(1, "uint16", (0,), ((0, 1000),)), np.arange(64, dtype=np.uint16).reshape(8, 8) * 20
    names = {"np": np, "bands": bands.as_json(), "values": values}
    exec(snippet, names)
    expected = Framing(8, 8).read(Record("a", values), bands).pixels
    np.testing.assert_allclose(names["pixels"].transpose(2, 0, 1), expected, atol=1e-6)
