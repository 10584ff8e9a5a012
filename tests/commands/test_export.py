import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import ssltk
from ssltk import UserError


def test_onnx_gives_the_features_of_embed_and_the_confidences_of_predict(aligned, images, command):
    Path("new/night").mkdir(parents=True)
    for index, file in enumerate(sorted(images.glob("val/night/*/*"))[::3]):
        Image.open(file).resize((16, 16)).save(f"new/night/{index}.png")
    assert command("export", aligned, "model.onnx", "--labelled", images / "train", "--domain", "night") == 0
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
    monkeypatch.setattr(sys.modules["ssltk.commands.onnx_file"], "MOST_BYTES", 100)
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
