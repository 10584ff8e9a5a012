import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from collection import photo
from PIL import Image
from safetensors.torch import load_file

import ssltk
from ssltk.encoders.adapter import TimmEncoder
from ssltk.encoders.fusion import fused
from ssltk.encoders.layer_shapes import measure_layers
from ssltk.patches import synchronise_batch_norm

FAMILIES = {
    "resnet": "test_resnet",
    "vit": "test_vit",
    "convnext": "test_convnext",
    "efficientnet": "test_efficientnet",
}


def build(size=32, views=None, **options):
    return TimmEncoder(ssltk.Context(size=size, views=views or {"x1": size}), **options)


@pytest.mark.parametrize("model", FAMILIES.values())
def test_timms_own_loader_and_transform_reproduce_embed(train, model):
    Path("photos").mkdir()
    for index, size in enumerate([(500, 333), (120, 400), (47, 33)]):
        photo(*size, seed=index).save(f"photos/{index}.jpg")
    train(f"encoder.model={model}", "views.size=32", "encoder.crop_pct=0.875", "encoder.framing=centre")
    loaded = timm.create_model("local-dir:run/encoder", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(loaded))
    keys, features = ssltk.embed("run", "photos")
    expected = loaded(torch.stack([transform(Image.open(f"photos/{key}")) for key in keys])).detach()
    # Centred, since an encoder that has hardly trained gives every image much the same direction.
    centred = (torch.as_tensor(part) - expected.mean(0) for part in (features, expected))
    assert torch.cosine_similarity(*centred).min() > 0.999


def test_a_process_without_ssltk_gets_the_same_features(finished, images):
    script = f"""
import sys
sys.modules["ssltk"] = None
import numpy, PIL.Image, timm
model = timm.create_model("local-dir:{finished}/encoder", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
numpy.save("theirs.npy", model(transform(PIL.Image.open("{images}/val/day/across/0.png"))[None]).detach().numpy())
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    theirs, ours = np.load("theirs.npy")[0], ssltk.embed(finished, images / "val").features[0]
    # Beside a GPU, embed runs there, and cuDNN's TF32 keeps ten bits of each input.
    tolerance = 1e-2 * np.abs(theirs).max() if torch.cuda.is_available() else 1e-5
    np.testing.assert_allclose(ours, theirs, atol=tolerance)


def test_the_feature_width_is_measured_and_not_taken_from_num_features():
    encoder = build(model="mobilenetv3_small_050")
    assert measure_layers(encoder, 32)["features"] == (1024,) != (encoder.model.num_features,)


def test_a_vit_takes_several_sizes_and_offers_its_tokens():
    encoder = build(views={"x1": 32, "local1": 16}, model="test_vit")
    assert measure_layers(encoder, 32)["blocks.3"] == (5, 64)
    assert measure_layers(encoder, 16)["blocks.3"] == (2, 64)


def test_the_small_resnet_has_the_cifar_stem():
    encoder = build(model="ssltk_resnet18_small")
    assert measure_layers(encoder, 32)["layer4"] == (512, 4, 4)
    assert sum(parameter.numel() for parameter in encoder.parameters()) == 11_176_512 - 64 * 3 * (49 - 9)


def test_alexnet_has_rotnets_shapes_at_full_and_quarter_width():
    with torch.device("meta"):
        full = measure_layers(build(224, model="ssltk_alexnet"), 224)
    maps = {
        "conv1": (64, 55, 55),
        "conv2": (192, 27, 27),
        "conv3": (384, 13, 13),
        "conv4": (256, 13, 13),
        "conv5": (256, 13, 13),
    }
    assert full == maps | {"patches": (36, 256), "fc6": (4096,), "fc7": (4096,), "features": (4096,)}
    quarter = measure_layers(build(96, model="ssltk_alexnet", args={"width": 0.25, "fc6": 512, "fc7": 64}), 96)
    assert (quarter["conv5"], quarter["fc7"]) == ((64, 5, 5), (64,))


@pytest.mark.parametrize(
    ("model", "args"),
    [
        ("ssltk_resnet18_small", "{channels = [4, 8, 8, 8]}"),
        ("ssltk_alexnet", "{width = 0.125, fc6 = 8, fc7 = 8, grid = 1}"),
    ],
)
def test_ssltks_own_architectures_export_with_their_widths(tiny, model, args):
    results = ssltk.train(tiny, [f"encoder.model={model}", f"encoder.args={args}", "views.size=67", "output=run"])
    scope = {}
    exec("\n".join(results["run"]["snippet"]), scope)
    assert results["run"]["snippet"][0] == "import timm, ssltk.models"
    assert scope["model"](torch.rand(1, 3, 67, 67)).shape == (1, 8)


def test_a_pretrained_encoder_keeps_its_early_stages_its_statistics_and_its_normalisation(train):
    timm.models._hub.save_for_hf(
        timm.create_model("test_resnet", zero_init_last=False), "published", safe_serialization=True
    )
    train("encoder.model=local-dir:published")
    before, after = load_file("published/model.safetensors"), load_file("run/encoder/model.safetensors")
    changed = [name for name in after if not after[name].equal(before[name])]
    assert {name.split(".")[0] for name in changed} == {"layer3", "layer4"}
    assert not [name for name in changed if "running" in name]
    assert timm.create_model("local-dir:run/encoder").pretrained_cfg["mean"] == [0.5, 0.5, 0.5]


def test_synchronising_batch_norm_keeps_fused_activations_and_taps():
    encoder, pixels = build(model="test_efficientnet", layers=("bn1",)).eval(), torch.rand(2, 3, 32, 32)
    before = encoder(pixels)
    synchronise_batch_norm(encoder)
    assert isinstance(encoder.model.bn1, torch.nn.SyncBatchNorm)
    torch.testing.assert_close(encoder.eval()(pixels), before)


def test_convolutions_behind_a_zeroed_batch_norm_still_train(finished):
    start, end = (load_file(finished / folder / "model.safetensors") for folder in ("start", "encoder"))
    assert not start["layer1.0.bn2.weight"].any()
    assert not end["layer1.0.conv1.weight"].equal(start["layer1.0.conv1.weight"])


@pytest.mark.parametrize(("layers", "folds"), [((), True), (("conv1",), False)])
def test_batch_norm_is_folded_for_inference_unless_a_layer_would_change(layers, folds):
    encoder, pixels = build(model="resnet18", args={"channels": [8] * 4}, layers=layers), torch.rand(4, 3, 32, 32)
    encoder(pixels)  # So that the statistics are not the identity's.
    fast = fused(encoder.eval(), pixels)
    assert (fast.model.conv1.bias is not None, encoder.model.conv1.bias) == (folds, None)
    torch.testing.assert_close(fast(pixels), encoder(pixels), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("model", ["test_vit", "test_convnext"])
def test_the_copy_for_inference_gives_the_same_layers_for_any_batch(model):
    encoder, pixels = build(model=model).eval(), torch.rand(5, 3, 32, 32)
    fast = fused(encoder, pixels)
    assert fast is not encoder
    with torch.no_grad():
        torch.testing.assert_close(fast(pixels), encoder(pixels), atol=1e-5, rtol=1e-4)
