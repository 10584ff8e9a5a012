"""A model loads whole or not at all, and its own config decides how it is shown an image."""

import json
import re
from functools import partial
from pathlib import Path

import pytest
import timm
import torch
from collection import photo
from safetensors.torch import save_file
from timm.models._hub import save_config_for_hf

import ssltk
from ssltk.encoders.adapter import TimmEncoder
from ssltk.encoders.export import export
from ssltk.encoders.layer_names import named_layers
from ssltk.encoders.model_names import find_model
from ssltk.inference.card import Card, load_encoder

CONTEXT = ssltk.Context(size=32, views={"x1": 32})
ARCHITECTURES = {
    "test_vit": {"depth": 1},
    "test_resnet": {},
    "test_convnext": {},
    "test_efficientnet": {},
    "test_byobnet": {},
    "test_nfnet": {},
    "deit_tiny_distilled_patch16_224": {"depth": 1, "embed_dim": 24},
    "eva02_tiny_patch14_224": {"depth": 1, "embed_dim": 24},
    "swin_tiny_patch4_window7_224": {"depths": (1, 1), "embed_dim": 6, "num_heads": (1, 1)},
    "test_mambaout": {},
}


def publish(name, config=None, **args):
    """As a download in ./published, with a classifier unless the args say otherwise."""
    model = timm.create_model(name, **{"num_classes": 5} | args).eval()
    Path("published").mkdir(exist_ok=True)
    save_config_for_hf(model, "published/config.json", data_config=config)
    save_file(model.state_dict(), "published/model.safetensors")
    return model


def features_by_timm(model, image):
    config = json.loads(Path("published/config.json").read_text())["pretrained_cfg"]
    pixels = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=config))(image)
    return model.forward_head(model.forward_features(pixels[None]), pre_logits=True).detach()


def gap(found, expected):
    return (found - expected).norm() / expected.norm()


def embedded(model, image):
    image.save("image.png")
    return torch.from_numpy(ssltk.embed(model, "image.png").features)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_tensor_that_is_renamed_missing_added_or_reshaped_is_refused_by_name(name):
    weights = publish(name, **ARCHITECTURES[name]).state_dict()
    source = find_model("published")
    load = partial(source.create, True, {}, source.best_size, 3, other_sizes=False)
    loaded = load().state_dict()
    assert all(tensor.equal(weights[key]) for key, tensor in loaded.items())
    matrices = [key for key, tensor in loaded.items() if tensor.ndim > 1]
    key = matrices[len(matrices) // 2]
    others = {other: tensor for other, tensor in weights.items() if other != key}
    for changed, message in (
        (others | {f"{key}_old": weights[key]}, f"lack {key}. It has no place for {key}_old."),
        (others, f"lack {key}."),
        (weights | {"extra.gamma": torch.ones(3)}, "no place for extra.gamma."),
        (others | {key: weights[key][1:].clone()}, f"another shape for {key}."),
    ):
        save_file(changed, "published/model.safetensors")
        with pytest.raises(ssltk.UserError, match=re.escape(message)):
            load()


@pytest.mark.parametrize("name", ["test_vit", "levit_128s"])
def test_the_classifier_may_be_stored_or_not(name):
    """LeViT's has a norm of its own, which timm's config does not name."""
    args = {"depth": (1, 1, 1)} if "levit" in name else {}
    weights = publish(name, **args).state_dict()
    with_it = load_encoder("published").model.state_dict()
    save_file({key: x for key, x in weights.items() if not key.startswith("head")}, "published/model.safetensors")
    torch.testing.assert_close(load_encoder("published").model.state_dict(), with_it)


def test_args_that_would_leave_weights_out_are_refused():
    publish("test_vit")
    with pytest.raises(ssltk.UserError, match=r"no place for blocks\.5\.attn.* and \d+ more"):
        TimmEncoder(CONTEXT, model="published", args={"depth": 5})


def test_weights_of_another_patch_size_are_resampled_only_on_request():
    weights = publish("test_vit", depth=1, patch_size=8).state_dict()
    publish("test_vit", depth=1)
    save_file(weights, "published/model.safetensors")
    with pytest.raises(ssltk.UserError, match=r"another shape for patch_embed\.proj\.weight"):
        load_encoder("published")
    assert TimmEncoder(CONTEXT, model="published", args={"patch_size": 4}).patch_size == 4


@pytest.mark.parametrize(
    ("crop_mode", "crop_pct"), [("center", 0.9), ("center", 1.15), ("squash", 0.9), ("border", 0.9)]
)
@pytest.mark.parametrize("shape", [(64, 64), (64, 32)])
def test_a_models_config_gives_its_shape_framing_and_border(crop_mode, crop_pct, shape):
    config = {"crop_mode": crop_mode, "crop_pct": crop_pct, "mean": (0.1, 0.9, 0.5)}
    model, image = publish("test_vit", config, img_size=shape, dynamic_img_size=False), photo(150, 203)
    assert gap(embedded("published", image), features_by_timm(model, image)) < 1e-3


def test_a_model_of_tall_images_trains_on_squares_and_is_exported_at_either_shape():
    model, image = publish("test_vit", img_size=(64, 16), dynamic_img_size=False), photo(90, 160)
    export(TimmEncoder(CONTEXT, model="published", size="best"), Path("tall"), CONTEXT, {})
    assert gap(embedded("tall", image), features_by_timm(model, image)) < 1e-3
    export(TimmEncoder(CONTEXT, model="published"), Path("square"), CONTEXT, {})
    # A grid of 4 x 1 has as many places as one of 2 x 2, whose rows must each repeat one position.
    positions = timm.create_model("local-dir:square", pretrained=True).pos_embed[0, 1:]
    torch.testing.assert_close(positions[0::2], positions[1::2])


def test_a_model_that_gives_tokens_has_their_mean_as_its_features():
    model, image = publish("test_vit", global_pool="", num_classes=0), photo(50, 50)
    torch.testing.assert_close(embedded("published", image), features_by_timm(model, image).mean(1))


def test_an_older_name_stands_for_the_weights_that_timm_gives_it():
    source = find_model("tf_efficientnet_b0_ns")
    assert (source.name, source.architecture) == ("tf_efficientnet_b0.ns_jft_in1k", "tf_efficientnet_b0")


def test_a_download_without_its_readme_is_not_taken_for_an_old_export():
    publish("test_vit")
    assert Card("published").bands is None


def test_a_module_with_other_layers_of_timm_or_torch_is_exported_for_timm():
    module = timm.create_model("test_vit", num_classes=0, mlp_layer=timm.layers.SwiGLUPacked, act_layer=torch.nn.SiLU)
    encoder, pixels = TimmEncoder(CONTEXT, model=module, size="best"), torch.rand(2, 3, 160, 160)
    export(encoder, Path("out"), CONTEXT, {"model": module})
    exec("\n".join(encoder.snippet(Path("out"))), names := {})
    expected = module.eval()((pixels - encoder.mean) / encoder.deviation)
    torch.testing.assert_close(names["model"]((pixels - encoder.mean) / encoder.deviation), expected)
    torch.testing.assert_close(load_encoder("out")(pixels)["features"], expected)


def test_a_module_with_a_layer_of_the_users_is_exported_as_weights_at_its_own_size():
    class Gate(torch.nn.Tanh):
        pass

    module = timm.create_model("test_vit", num_classes=0, act_layer=Gate, dynamic_img_size=False)
    assert TimmEncoder.view_size({"model": module, "pretrained": True, "args": {}}, 32, torch.device("cpu")) == 160
    context = ssltk.Context(size=160)
    export(TimmEncoder(context, model=module), Path("out"), context, {"model": module})
    assert isinstance(load_encoder("out").model.blocks[0].mlp.act, Gate)


def test_only_layers_can_be_named_in_a_config():
    args = {"a": "torch.nn.SiLU", "b": "os.system", "c": "torch.nn.init", "d": "timm.layers.set_fused_attn"}
    assert named_layers(args) == {"a": torch.nn.SiLU}
