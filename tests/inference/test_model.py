"""The loop from images to features, its precision, and `ssltk.load`."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from collection import photo
from PIL import Image
from torch import nn

import ssltk
from ssltk import UserError
from ssltk.data.records import Record
from ssltk.inference.card import load_encoder
from ssltk.inference.features import features_of
from ssltk.inference.model import Model

ARRAY = np.random.default_rng(0).integers(0, 256, (20, 8, 8, 3), dtype=np.uint8)
RECORDS = [Record(str(row), image) for row, image in enumerate(ARRAY)]
PIXELS = torch.from_numpy(ARRAY).permute(0, 3, 1, 2) / 255


class Linear(nn.Module):
    def __init__(self, offset=0.0, most_images=None):
        super().__init__()
        self.layer, self.most_images = nn.Linear(192, 16), most_images
        nn.init.constant_(self.layer.bias, offset)

    def forward(self, pixels):
        if self.most_images and len(pixels) > self.most_images:
            raise torch.OutOfMemoryError
        return self.layer(pixels.flatten(1))


@pytest.mark.parametrize(("offset", "precision", "tolerance"), [(0, "bf16", 0.02), (100, "fp32", 1e-4)])
def test_bf16_is_used_unless_its_rounding_would_blur_the_images_together(offset, precision, tolerance):
    module = Linear(offset)
    model = Model(load_encoder(module, 8), precision="bf16")
    assert model.precision == precision
    torch.testing.assert_close(features_of(model, RECORDS).vectors, module(PIXELS).detach(), atol=tolerance, rtol=0)


def test_a_batch_that_overflows_in_fp16_is_computed_again_in_float32():
    module = Linear()
    nn.init.constant_(module.layer.weight[0], 400)  # 192 white values give 76,800, and fp16 ends at 65,504.
    model = Model(load_encoder(module, 8), precision="fp16")
    [white] = features_of(model, [Record("white", np.full((8, 8, 3), 255, np.uint8))]).vectors
    assert (model.precision, white[0].item()) == ("fp16", 76_800)


def test_the_batch_is_halved_until_it_fits_the_memory():
    module = Linear(most_images=3)
    model = Model(load_encoder(module, 8))
    model.batch_size = 16
    torch.testing.assert_close(features_of(model, RECORDS).vectors, module.layer(PIXELS.flatten(1)).detach())
    assert model.batch_size == 2


def test_float32_is_not_rounded_to_tf32_as_cudnn_does_by_default():
    model, seen = Model(load_encoder(Linear(), 8)), []
    model.encoder.register_forward_hook(lambda *_: seen.append(torch.backends.cudnn.conv.fp32_precision))
    features_of(model, RECORDS)
    assert set(seen) == {"ieee"} and torch.backends.cudnn.conv.fp32_precision == "tf32"


def test_patches_are_timms_tokens_in_their_places_for_a_frame_that_is_not_square():
    theirs = timm.create_model("test_vit", img_size=64, dynamic_img_size=True, num_classes=0).eval()
    image = photo(64, 32)
    found = ssltk.load(theirs).patches([image], size=(32, 64))
    config = timm.data.resolve_model_data_config(theirs)
    pixels = (torch.tensor(np.array(image)) / 255 - torch.tensor(config["mean"])) / torch.tensor(config["std"])
    expected = theirs.forward_features(pixels.permute(2, 0, 1)[None])[:, 1:].detach().view(1, 2, 4, -1)
    np.testing.assert_allclose(found.features, expected, atol=1e-4)
    assert found.boxes[0, 1, 2].tolist() == [0.5, 0.5, 0.75, 1]
    with pytest.raises(UserError, match="do not divide"):
        ssltk.load(theirs).patches([image], size=(40, 64))


def test_a_loaded_run_gives_the_features_of_embed_and_patches_that_average_to_them(finished, images):
    model = ssltk.load(finished)
    keys, features = model.features(images / "val")
    assert np.array_equal(features, ssltk.embed(finished, images / "val").features)
    np.testing.assert_allclose(model.patches(images / "val").features.mean((1, 2)), features, atol=1e-5)
    early = model.patches(images / "val", "layer1", size=(16, 32))
    assert early.keys.tolist() == keys.tolist() and early.features.shape == (36, 4, 8, 8)
    with pytest.raises(UserError, match="no grid of patches"):
        model.patches(images / "val", "features")


def test_eval_and_predict_agree_on_copies_and_on_trained_labels_in_another_format(train, images, capsys):
    train("head.name=supervised", "views.count=1", "train.steps=1")
    trained, new = sorted(images.glob("train/day/*/*.png")), sorted(images.glob("val/day/*/*.png"))
    for number, file in enumerate([*trained, *new, *new[:5]]):
        Path("mixed", file.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(file).save(f"mixed/{file.parent.name}/{number}.{'tif' if number % 2 else 'bmp'}")
    capsys.readouterr()
    ssltk.predict("run", "mixed", "mixed")
    printed = capsys.readouterr().out
    verdict = ssltk.evaluate("run", ["data.train=mixed"])["verdict"]
    assert verdict["images"] == len(new) and f"on {len(new)} labels" in printed
    assert "5 exact copies" in " ".join(verdict["notes"]) and "5 of the labelled images are copies" in printed


HOST = """
import logging, warnings, numpy, PIL.Image, timm, torch
torch.set_num_threads(1)
def state():
    levels = [logging.getLogger(name).level for name in ("timm", "imagecodecs")]
    hidden = [rule for rule in warnings.filters if "PIL" in repr(rule)]
    return torch.get_num_threads(), PIL.Image.MAX_IMAGE_PIXELS, torch.get_rng_state().tolist(), levels, hidden
model = timm.create_model("test_resnet")
PIL.Image.new("RGB", (9, 9)).save("a.jpg")
before = state()
import ssltk
ssltk.embed(model, "a.jpg", overrides={"views.size": 32, "train.threads": 2})
assert state() == before
"""


def test_a_call_leaves_its_callers_process_as_it_was():
    subprocess.run([sys.executable, "-c", HOST], check=True)
