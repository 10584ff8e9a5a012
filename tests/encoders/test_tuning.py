"""Which parts of a pretrained model train, how fast, and the whitening that ends it."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torchvision.transforms import Normalize

import ssltk
from ssltk.constraints.anchor import Anchor
from ssltk.encoders.adapter import TimmEncoder
from ssltk.encoders.export import export
from ssltk.encoders.whitening import half_whitening
from ssltk.inference.card import load_encoder

CONTEXT = ssltk.Context(size=32, views={"x1": 32})


def trained_parts(encoder):
    names = [name.split(".") for name, parameter in encoder.model.named_parameters() if parameter.requires_grad]
    return list(dict.fromkeys(".".join(name[: 2 if name[0] == "blocks" else 1]) for name in names))


@pytest.mark.parametrize(
    ("model", "freeze", "parts"),
    [
        ("test_vit", 0.8, ["blocks.5", "norm"]),
        ("test_vit", True, ["blocks.3", "blocks.4", "blocks.5", "norm"]),
        ("test_resnet", 0.8, ["layer4"]),
        ("test_resnet", 0.99, ["layer4"]),
        ("test_resnet", "layer1", ["layer2", "layer3", "layer4"]),
    ],
)
def test_freezing_goes_by_a_name_or_a_share_and_leaves_the_last_stage(model, freeze, parts):
    assert trained_parts(TimmEncoder(CONTEXT, model=model, freeze=freeze)) == parts


def test_each_stage_learns_at_a_share_of_the_next_ones_rate():
    encoder = TimmEncoder(CONTEXT, model="test_vit", layer_decay=0.5)
    scales = {parameter: group["lr_scale"] for group in encoder.parameter_groups() for parameter in group["params"]}
    named = {name: scales[parameter] for name, parameter in encoder.model.named_parameters()}
    expected = {"pos_embed": 1 / 32, "blocks.0.mlp.fc2.bias": 1 / 32, "blocks.4.norm1.weight": 0.5}
    expected |= {"blocks.5.attn.qkv.weight": 1, "norm.bias": 1}
    assert {name: named[name] for name in expected} == expected


def test_half_whitening_takes_the_square_root_of_the_ratio_of_variances():
    corners = torch.tensor([[4.0, 1], [4, -1], [-4, 1], [-4, -1]]).repeat(10_000, 1) + 7  # Variances of 16 and 1.
    weight, bias = half_whitening(corners)
    whitened = corners @ weight.T + bias
    torch.testing.assert_close(whitened.mean(0), torch.zeros(2), atol=1e-4, rtol=0)
    torch.testing.assert_close(whitened.var(0), torch.tensor([1.6, 0.4]), atol=1e-3, rtol=0)


@given(count=st.integers(1, 12), dim=st.integers(1, 20), spread=st.sampled_from([0, 1e-3, 1, 1e4]))
def test_whitening_loses_no_direction_however_few_or_alike_the_images(count, dim, spread):
    weight, bias = half_whitening(spread * torch.randn(count, dim, generator=torch.Generator().manual_seed(0)))
    assert bias.isfinite().all()
    assert torch.linalg.cond(weight) < 2


@pytest.mark.parametrize(
    ("model", "args"),
    [
        ("test_vit", {}),
        ("test_resnet", {"zero_init_last": False}),
        ("test_convnext", {}),
        ("deit_tiny_distilled_patch16_224", {"depth": 1, "embed_dim": 24}),
    ],
)
def test_a_whitened_export_gives_centred_features_in_timm_and_can_be_whitened_anew(model, args):
    encoder, pixels = TimmEncoder(CONTEXT, model=model, args=args, whiten=True).eval(), torch.rand(40, 3, 32, 32)
    plain = encoder(pixels)["features"].detach()
    weight, bias = half_whitening(plain)
    expected, close = plain @ weight.T + bias, {"atol": 5e-3, "rtol": 0}
    export(encoder.ending_in((weight, bias)), Path("out"), CONTEXT, {})
    assert encoder(pixels)["features"].equal(plain)

    theirs = timm.create_model("local-dir:out", pretrained=True).eval()
    normalise = Normalize(theirs.pretrained_cfg["mean"], theirs.pretrained_cfg["std"])
    torch.testing.assert_close(theirs(normalise(pixels)), expected, **close)
    for again in (load_encoder("out"), load_encoder(theirs), load_encoder("out").ending_in((weight, bias))):
        torch.testing.assert_close(again(pixels)["features"], expected, **close)
    export(load_encoder("out").ending_in(None), Path("bare"), CONTEXT, {})
    torch.testing.assert_close(load_encoder("bare")(pixels)["features"], plain, **close)


def test_a_module_with_no_place_for_the_whitening_is_exported_as_it_is(tiny, capsys):
    ssltk.train(tiny, {"encoder.model": torch.nn.Conv2d(3, 4, 3), "encoder.args": {}, "encoder.whiten": True})
    assert "has no place for a last linear layer" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("model", "freeze", "shared"),
    [
        ("test_vit", 0.8, "blocks.4"),
        ("test_resnet", True, "layer2"),
        ("test_convnext", 0.8, "stages.2"),
        ("test_efficientnet", 0.8, None),
        ("test_vit", False, None),
    ],
)
def test_the_anchor_measures_the_drift_from_the_start_and_shares_its_frozen_stages(model, freeze, shared):
    encoder = TimmEncoder(CONTEXT, model=model, freeze=freeze, freeze_norm=True)
    anchor = Anchor(replace(CONTEXT, encoder=encoder), views=("x1",))
    pixels, calls = torch.rand(4, 3, 32, 32), []
    before = encoder(pixels)["features"].detach()
    for parameter in encoder.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    layers = encoder(pixels)
    next(anchor.start.module.model.children()).register_forward_hook(lambda *_: calls.append(1))
    step = SimpleNamespace(
        views={"x1": ssltk.View(pixels)},
        features=lambda view, layer="features": layers[layer],
        run=lambda function, *inputs: function(*inputs),
    )
    expected = (2 - 2 * torch.cosine_similarity(layers["features"], before)).mean()
    torch.testing.assert_close(anchor(step), expected)
    assert expected > 0.01
    assert (anchor.shared, bool(calls)) == (shared, shared is None)


def test_adapt_trains_the_top_of_any_download_and_exports_it_whitened_at_its_own_size(images):
    published = timm.create_model("test_vit", img_size=128, num_classes=0)
    timm.models._hub.save_for_hf(published, "published", safe_serialization=True, data_config={"img_size": 128})
    overrides = {"data.train": images / "val", "encoder.model": "published", "output": "run"}
    overrides["evaluation.keep_best"] = False
    results = ssltk.train("adapt", overrides | {"train.batch_size": 18, "evaluation.report": False})
    before, after = published.state_dict(), load_file("run/encoder/model.safetensors")
    changed = {
        name.rsplit(".", 1)[0][:8] for name in after if name not in before or not after[name].equal(before[name])
    }
    assert changed == {"blocks.4", "blocks.5", "norm", "head"}
    assert results["run"]["size"] == results["verdict"]["start"]["size"] == 128
    features = torch.from_numpy(ssltk.embed("run", images / "val").features)
    assert features.mean(0).norm() < 0.2 * features.std(0).norm()
