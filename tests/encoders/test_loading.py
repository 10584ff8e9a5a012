"""Where weights come from, and what an export keeps."""

import json
import os
import signal
import stat
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from safetensors.torch import load_file
from torch import nn

import ssltk
from ssltk.encoders import model_names, modules
from ssltk.encoders.adapter import TimmEncoder
from ssltk.encoders.export import export, read_extras, write_extras
from ssltk.inference.card import load_encoder

CONTEXT = ssltk.Context(size=32, views={"x1": 32})


def publish(name, **args):
    """A model in ./published, as the hub would hold it."""
    model = timm.create_model(name, num_classes=0, **args).eval()
    timm.models._hub.save_for_hf(model, "published", safe_serialization=True)
    return model


def features_by_timm(model, pixels):
    config = timm.data.resolve_model_data_config(model)
    return model.eval()(torchvision.transforms.Normalize(config["mean"], config["std"])(pixels))


@pytest.mark.parametrize("name", ["{run}", "{run}/encoder", "local-dir:{run}/encoder", "local-dir:{run}"])
def test_a_folder_that_is_named_is_loaded(finished, name):
    encoder = TimmEncoder(CONTEXT, model=name.format(run=finished))
    assert encoder.pretrained
    torch.testing.assert_close(dict(encoder.model.state_dict()), load_file(finished / "encoder/model.safetensors"))


@pytest.mark.parametrize(
    ("name", "pretrained", "loaded"),
    [
        ("test_vit.r160_in1k", None, True),
        ("hf-hub:somebody/theirs", None, True),
        ("test_vit", True, True),
        ("test_vit", None, False),
        ("test_vit.r160_in1k", False, False),
    ],
)
def test_a_tag_or_a_hub_name_is_loaded_unless_the_recipe_says_otherwise(monkeypatch, name, pretrained, loaded):
    published = publish("test_vit")
    monkeypatch.setattr(timm.models._hub, "hf_hub_download", lambda *_, filename, **__: f"published/{filename}")
    monkeypatch.setattr(timm.models._hub, "download_from_hf", lambda _, filename, **__: f"published/{filename}")
    encoder = TimmEncoder(CONTEXT, model=name, pretrained=pretrained)
    assert encoder.model.blocks[0].mlp.fc1.weight.equal(published.blocks[0].mlp.fc1.weight) == loaded


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (
            "test_vit.r160_in1k",
            "cannot load test_vit.r160_in1k.*With no network, run `hf download timm/test_vit.r160_in1k",
        ),
        ("hf-hub:somebody/onnx", "in neither timm's format nor transformers'"),
        ("somebody/absent", "somebody/absent is no run folder, and cannot load .* huggingface.co"),
        ("runs/mien", "runs/mien is no run folder. Give"),
        (".", "is no run folder"),
        ("local-dir:absent", "absent is no run folder"),
        ("https://example.org/weights.pth", "is no model's name"),
    ],
)
def test_weights_that_cannot_be_had_are_explained(monkeypatch, name, message):
    Path("runs").mkdir()
    Path("onnx.json").write_text('{"opset": 17}')
    if "onnx" in name:
        monkeypatch.setattr(timm.models._hub, "download_from_hf", lambda *_, **__: "onnx.json")
    with pytest.raises(ssltk.UserError, match=message):
        load_encoder(name)


def test_dinov2_is_best_used_at_224_px_and_other_models_at_their_own_size():
    names = ("vit_small_patch14_dinov2.lvd142m", "vit_base_patch16_384", "resnet18.a1_in1k")
    assert [model_names.find_model(name).best_size for name in names] == [224, 384, 224]


def test_the_start_is_the_download_itself_whatever_size_training_has():
    published, pixels = publish("test_vit"), torch.rand(2, 3, 160, 160)
    export(TimmEncoder(CONTEXT, model="published").start(), Path("start"), CONTEXT, {})
    start = load_encoder("start")
    assert start.size == 160
    torch.testing.assert_close(start(pixels)["features"], features_by_timm(published, pixels))


def test_an_encoder_trains_on_small_views_and_exports_at_its_best_size():
    published, pixels = publish("test_vit"), torch.rand(2, 3, 160, 160)
    encoder = TimmEncoder(CONTEXT, model="published", size="best")
    assert encoder(torch.rand(2, 3, 32, 32))["patches"].shape[1] == 4
    export(encoder, Path("out"), CONTEXT, {})
    theirs = timm.create_model("local-dir:out", pretrained=True)
    assert timm.data.resolve_model_data_config(theirs)["input_size"] == (3, 160, 160)
    torch.testing.assert_close(features_by_timm(theirs, pixels), features_by_timm(published, pixels))


def test_an_export_whose_patches_do_not_divide_its_size_still_gives_its_features():
    published, pixels = publish("test_vit", img_size=40, dynamic_img_size=False), torch.rand(2, 3, 40, 40)
    torch.testing.assert_close(load_encoder("published")(pixels)["features"], features_by_timm(published, pixels))
    with pytest.raises(ssltk.UserError, match="Choose a size of 48 or 64"):
        load_encoder("published", size=50)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
@pytest.mark.parametrize("channels", [1, 6])
def test_a_refitted_stem_sees_grey_as_before_learns_and_loads_in_timm(name, channels):
    published, context = publish(name), ssltk.Context(size=160, views={"x1": 160}, channels=channels)
    encoder, grey = TimmEncoder(context, model="published").eval(), torch.rand(2, 1, 160, 160)
    bands, expected = grey.expand(-1, channels, -1, -1), features_by_timm(published, grey.expand(-1, 3, -1, -1))
    torch.testing.assert_close(encoder(bands)["features"], expected, atol=1e-4, rtol=1e-4)
    assert encoder.model.get_submodule(published.pretrained_cfg["first_conv"]).weight.requires_grad
    export(encoder, Path("out"), context, {})
    theirs = timm.create_model("local-dir:out", pretrained=True)
    torch.testing.assert_close(features_by_timm(theirs, bands), expected, atol=1e-4, rtol=1e-4)


def test_weights_for_some_bands_are_not_used_for_others():
    context = ssltk.Context(size=32, channels=13)
    export(TimmEncoder(context, model="test_resnet"), Path("out"), context, {})
    assert load_encoder("out")(torch.rand(1, 13, 32, 32))["features"].shape == (1, 96)
    with pytest.raises(ssltk.UserError, match="trained on 13 channels, and these images have 4"):
        load_encoder("out", channels=4)


def test_extras_travel_with_the_export_and_a_newer_format_is_refused():
    encoder = TimmEncoder(CONTEXT, model="test_resnet")
    encoder.extras["bands"] = {"low": [0.5]}
    export(encoder, Path("out"), CONTEXT, {})
    write_extras(Path("out"), domain_means={"a": [1.0]})
    assert (
        load_encoder("out").extras
        == read_extras(Path("out"))
        == {"bands": {"low": [0.5]}, "domain_means": {"a": [1.0]}}
    )
    Path("out/ssltk.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(ssltk.UserError, match="a newer ssltk wrote"):
        load_encoder("out")


def test_loading_an_encoder_draws_no_random_numbers(finished):
    before = torch.get_rng_state()
    load_encoder(finished)
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o077, 0o600)])
def test_an_export_is_as_readable_as_the_umask_says(umask, mode):
    before = os.umask(umask)
    try:
        export(TimmEncoder(CONTEXT, model="test_resnet"), Path("out"), CONTEXT, {})
    finally:
        os.umask(before)
    assert {stat.S_IMODE(file.stat().st_mode) for file in Path("out").iterdir()} == {mode}


def test_an_export_that_does_not_fit_on_the_disk_leaves_the_last_one():
    resource = pytest.importorskip("resource")
    encoder = TimmEncoder(CONTEXT, model="test_resnet")
    export(encoder, Path("out"), CONTEXT, {})
    weights, limits = Path("out/model.safetensors").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(weights) // 2, limits[1]))
    try:
        with pytest.raises(ssltk.UserError, match=r"cannot write out: .*too large"):
            export(encoder, Path("out"), CONTEXT, {})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert os.listdir() == ["out"]
    assert Path("out/model.safetensors").read_bytes() == weights


def test_a_timm_module_keeps_its_weights_takes_another_size_and_exports_for_timm():
    module = timm.create_model("test_vit", depth=2, drop_path_rate=0.1)
    encoder = TimmEncoder(CONTEXT, model=module)
    export(encoder, Path("out"), CONTEXT, {"model": module})
    theirs = timm.create_model("local-dir:out", pretrained=True)
    assert theirs.blocks[1].mlp.fc1.weight.equal(module.blocks[1].mlp.fc1.weight)
    assert theirs(torch.rand(1, 3, 32, 32)).shape == (1, 64)


def test_a_timm_module_that_was_patched_stays_patched():
    module, pixels = timm.create_model("test_resnet", num_classes=0, zero_init_last=False), torch.rand(2, 3, 32, 32)
    module.maxpool = nn.Identity()
    export(TimmEncoder(CONTEXT, model=module), Path("out"), CONTEXT, {"model": module})
    torch.testing.assert_close(load_encoder("out")(pixels)["features"], features_by_timm(module, pixels))


def test_any_module_trains_as_a_copy_and_its_weights_load_back_into_it(tiny, images, monkeypatch):
    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 6, 3))
    before, pixels = module[0].weight.clone(), torch.rand(2, 3, 16, 16)
    results = ssltk.train(tiny, {"encoder.model": module, "output": "run"})
    assert module[0].weight.equal(before)
    features = load_encoder("run")(pixels)["features"]
    assert ssltk.embed("run", images / "val").features.shape == (36, 6)
    exec("\n".join(results["run"]["snippet"]), {"module": module})
    assert not module[0].weight.equal(before)
    torch.testing.assert_close(features, module(pixels).mean((2, 3)))
    monkeypatch.setattr(modules, "_EXPORTED", {})  # As in a later process.
    with pytest.raises(ssltk.UserError, match=r"holds the weights of an nn.Module, and not its code"):
        load_encoder("run")


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Flatten(), "has no parameters"),
        (nn.Conv2d(1, 4, 3), "cannot take images of 3 channels"),
        (nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(0)), r"must return \[batch, dim\]"),
    ],
)
def test_a_module_that_is_no_encoder_is_explained(module, message):
    with pytest.raises(ssltk.UserError, match=message):
        load_encoder(module)
