"""Layers, masks and checkpointing."""

import pytest
import timm
import torch
from einops import repeat
from torch.utils.flop_counter import FlopCounterMode

import ssltk
from ssltk.encoders.adapter import TimmEncoder
from ssltk.testing.trial import graph_breaks

ROTARY = {
    "model": "vit_small_patch16_dinov3",
    "args": {"depth": 2, "embed_dim": 48, "num_heads": 3, "init_values": 1.0},
}
DISTILLED = {"model": "deit_tiny_distilled_patch16_224", "args": {"depth": 2, "embed_dim": 24}}
SWIN = {"model": "swin_tiny_patch4_window7_224", "args": {"depths": [1, 1, 1, 1], "embed_dim": 6}}
LEVIT = {"model": "levit_128s", "args": {"depth": [1, 1, 1]}}
TRANSFORMERS = [{"model": "test_vit"}, {"model": "test_vit2"}, ROTARY, DISTILLED]


def build(side=64, views=None, **options):
    return TimmEncoder(ssltk.Context(size=side, views=views or {"x1": side}), **options)


def name_of(options):
    return options["model"]


def hiding(images, patches, keep):
    return torch.rand(images, patches).argsort(1) >= keep


@pytest.mark.parametrize(
    "options", [*TRANSFORMERS, SWIN, LEVIT, {"model": "test_resnet"}, {"model": "test_efficientnet"}], ids=name_of
)
def test_each_layer_is_its_modules_output_and_patches_come_first(options):
    encoder, pixels, expected = build(**options).eval(), torch.rand(2, 3, 64, 64), {}
    plain = timm.create_model(options["model"], **timm.models.get_model_args(encoder.model)).eval()
    plain.load_state_dict(encoder.model.state_dict())
    for name in [info["module"] for info in plain.feature_info]:
        plain.get_submodule(name).register_forward_hook(lambda *call, name=name: expected.update({name: call[2]}))
    expected["features"] = plain((pixels - encoder.mean) / encoder.deviation)
    if options is SWIN:
        expected = {name: x.permute(0, 3, 1, 2) if x.ndim == 4 else x for name, x in expected.items()}
    layers = encoder(pixels)
    assert list(layers) == ["patches", *expected]
    torch.testing.assert_close({name: layers[name] for name in expected}, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("options", TRANSFORMERS, ids=name_of)
def test_a_transformers_patches_are_normed_and_have_no_prefix_tokens(options):
    patches = build(**options)(torch.rand(2, 3, 64, 64))["patches"]
    assert patches.shape[1] == 16
    torch.testing.assert_close(patches.std(-1, correction=0), torch.ones(2, 16), atol=0.02, rtol=0)


def test_a_cnns_patches_are_its_last_map_row_by_row():
    layers = build(model="test_resnet")(torch.rand(2, 3, 64, 64))
    assert layers["patches"][:, 1].equal(layers["layer4"][:, :, 0, 1])


@pytest.mark.parametrize("keep", [4, None], ids=["dropped", "replaced"])
@pytest.mark.parametrize("options", TRANSFORMERS, ids=name_of)
def test_hidden_pixels_change_nothing_and_visible_ones_do(options, keep):
    encoder, pixels, mask = build(**options).eval(), torch.rand(3, 3, 64, 64), hiding(3, 16, 4)
    hidden, noise = repeat(mask, "b (h w) -> b 1 (h 16) (w 16)", h=4), torch.rand_like(pixels)
    layers = encoder.forward_masked(pixels, mask, keep)
    assert layers["patches"].shape[1] == (keep or 16)
    torch.testing.assert_close(encoder.forward_masked(noise.where(hidden, pixels), mask, keep), layers)
    assert not encoder.forward_masked(pixels.where(hidden, noise), mask, keep)["features"].allclose(layers["features"])
    assert encoder(pixels)["patches"].shape[1] == 16


@pytest.mark.parametrize("options", TRANSFORMERS, ids=name_of)
def test_dropping_patches_equals_forbidding_attention_to_them(options):
    encoder, pixels, mask = build(**options).eval(), torch.rand(3, 3, 64, 64), hiding(3, 16, 5)
    model = encoder.model
    allowed = torch.cat([torch.ones(3, model.num_prefix_tokens, dtype=torch.bool), ~mask], dim=1)
    attention = torch.zeros(allowed.shape).masked_fill(~allowed, -torch.inf)[:, None, None]
    tokens = model.forward_features((pixels - encoder.mean) / encoder.deviation, attn_mask=attention)
    expected = model.fc_norm(tokens[:, model.num_prefix_tokens :][~mask]).view(3, 5, -1)
    torch.testing.assert_close(encoder.forward_masked(pixels, mask, 5)["patches"], expected, atol=1e-4, rtol=1e-4)


def test_with_three_quarters_dropped_a_vit_does_under_a_third_of_the_work():
    with torch.device("meta"):
        encoder, pixels = build(224, model="vit_small_patch16_224"), torch.rand(1, 3, 224, 224)
        with FlopCounterMode(display=False) as whole:
            encoder(pixels)
        with FlopCounterMode(display=False) as masked:
            encoder.forward_masked(pixels, torch.arange(196)[None] >= 49, 49)
    assert 0.2 < masked.get_total_flops() / whole.get_total_flops() < 0.3


@pytest.mark.parametrize(
    ("options", "side", "patches", "keep", "message"),
    [
        ({"model": "test_resnet"}, 64, 16, 4, r"\(test_resnet\) has none to hide. Choose a vision transformer"),
        (SWIN, 64, 256, None, "has none to hide"),
        (DISTILLED, 72, 16, 4, "a view of 72 px.*Choose a size of 64 or 80"),
        ({"model": "test_vit"}, 64, 9, 4, r"of the shape \[2, 16\]"),
        ({"model": "test_vit", "args": {"patch_drop_rate": 0.5}}, 64, 16, 4, "with no patch_drop_rate"),
    ],
)
def test_a_mask_that_cannot_be_applied_is_explained(options, side, patches, keep, message):
    with pytest.raises(ssltk.UserError, match=message):
        build(64, **options).forward_masked(torch.rand(2, 3, side, side), hiding(2, patches, 4), keep)


@pytest.mark.parametrize(
    ("views", "options", "message"),
    [
        ({"x1": 72}, {"model": "test_vit"}, "x1 has 72 px.*last 8 rows and columns. Choose a size of 64 or 80"),
        ({"x1": 64, "local1": 24}, {"model": "test_vit"}, "local1 has 24 px.*16 or 32"),
        ({"x1": 64}, {"model": "test_vit", "size": 70}, "encoder.size is 70 px"),
        ({"x1": 66}, SWIN, "patches of 4 px"),
        ({"x1": 64, "local1": 32}, LEVIT, "levit_128s cannot take the view local1, of 32 px.*give all views that size"),
    ],
)
def test_a_size_that_the_model_cannot_see_whole_is_refused(views, options, message):
    with pytest.raises(ssltk.UserError, match=message):
        build(views["x1"], views, **options)


def test_a_mixer_refuses_multi_crop_and_a_distilled_deit_takes_it():
    views = {"x1": 64, "local1": 32}
    assert build(64, views, **DISTILLED)(torch.rand(2, 3, 32, 32))["patches"].shape == (2, 4, 24)
    with torch.device("meta"), pytest.raises(ssltk.UserError, match="cannot take the view local1"):
        build(64, views, model="mixer_s32_224")


def saved_bytes_layers_and_gradients(encoder, pixels, mask):
    saved = {}

    def note(tensor):
        if not isinstance(tensor._base if tensor._is_view() else tensor, torch.nn.Parameter):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    torch.manual_seed(1)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        layers = encoder(pixels) if mask is None else encoder.forward_masked(pixels, mask, 8)
    sum(layer.sin().mean() for layer in layers.values()).backward()
    return sum(saved.values()), layers, [parameter.grad for parameter in encoder.parameters()]


@pytest.mark.parametrize(
    ("options", "masked", "share"),
    [
        (
            {"model": "test_vit", "args": {"drop_path_rate": 0.3, "patch_size": 4}, "layers": ("blocks.1.mlp",)},
            False,
            0.2,
        ),
        ({"model": "test_vit", "args": {"patch_size": 4}}, True, 0.5),
        ({"model": "test_resnet", "args": {"zero_init_last": False}}, False, 0.9),
    ],
)
def test_checkpointing_saves_memory_and_keeps_layers_and_gradients(options, masked, share):
    pixels, mask, found = torch.rand(4, 3, 32, 32), hiding(4, 64, 8) if masked else None, []
    for checkpointing in (False, True):
        torch.manual_seed(0)
        found.append(saved_bytes_layers_and_gradients(build(32, checkpointing=checkpointing, **options), pixels, mask))
    plain, recomputed = found
    assert recomputed[0] < share * plain[0]
    assert list(recomputed[1]) == list(plain[1])
    torch.testing.assert_close(recomputed[1:], plain[1:])


@pytest.mark.parametrize(
    "options", [{"model": "test_resnet", "layers": ("conv1",)}, {"model": "test_vit"}], ids=name_of
)
def test_it_compiles_as_one_graph(options):
    encoder, pixels = build(32, **options), torch.rand(2, 3, 32, 32)
    if encoder.patch_size:
        assert not graph_breaks(
            lambda x, mask: (encoder(x), encoder.forward_masked(x, mask, 2)), pixels, hiding(2, 4, 2)
        )
    else:
        assert not graph_breaks(encoder, pixels)


def test_timms_exemptions_from_decay_are_found_by_whole_name_or_by_part():
    assert build(model="test_vit").no_weight_decay() == {"model.pos_embed", "model.cls_token"}
    tables = {f"model.layers.{stage}.blocks.0.attn.relative_position_bias_table" for stage in range(4)}
    assert build(**SWIN).no_weight_decay() == tables


@pytest.mark.parametrize(
    ("options", "image_side", "device", "side"),
    [
        ({"model": "test_resnet"}, 32, "cuda", 32),
        ({"model": "test_resnet"}, None, "cpu", 96),
        ({"model": "test_resnet.r160_in1k"}, 32, "cpu", 96),
        ({"model": "test_resnet.r160_in1k"}, 4000, "cuda", 160),
        ({"model": "test_vit.r160_in1k", "args": {"patch_size": 14, "img_size": 154}}, 4000, "cpu", 98),
        ({"model": "test_vit.r160_in1k"}, 70, "cuda", 144),
        ({**LEVIT, "pretrained": True}, 4000, "cpu", 224),
    ],
)
def test_the_automatic_view_size_suits_the_images_the_device_and_the_model(options, image_side, device, side):
    assert TimmEncoder.view_size({"pretrained": None, "args": {}} | options, image_side, torch.device(device)) == side
