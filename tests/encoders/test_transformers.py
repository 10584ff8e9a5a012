"""Tiny models of each family, against what transformers itself gives."""

import json
import re
from pathlib import Path

import pytest
import torch
from collection import photo
from safetensors.torch import load_file, save_file

import ssltk
from ssltk.encoders.adapter import TimmEncoder, TransformersEncoder
from ssltk.encoders.export import export
from ssltk.encoders.frozen_stages import last_frozen_stage
from ssltk.encoders.whitening import half_whitening
from ssltk.inference.card import load_encoder
from ssltk.testing import check_encoder

pytestmark = pytest.mark.libraries

CONTEXT = ssltk.Context(size=16, views={"x1": 16})
VIT = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
WIDE = VIT | {"intermediate_size": 32}
TEXT = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
CNN = {"hidden_sizes": [8, 16], "depths": [1, 1]}
CROPPED = {"size": {"shortest_edge": 37}, "crop_size": {"height": 32, "width": 32}}
SQUASHED, CONVNEXT = {"size": {"height": 32, "width": 32}}, {"size": {"shortest_edge": 32}, "crop_pct": 0.875}
FAMILIES = {  # The class that is stored, its config, its processor, and how many patches it has.
    "Dinov2Model": (VIT, "Bit", CROPPED, 16),
    "Dinov2WithRegistersModel": (VIT, "Bit", CROPPED, 16),
    "DINOv3ViTModel": (WIDE | {"num_register_tokens": 2}, "DINOv3ViT", SQUASHED, 16),
    "ViTModel": (WIDE, "ViT", SQUASHED, 16),
    "ViTForImageClassification": (WIDE, "ViT", SQUASHED, 16),
    "ViTMAEForPreTraining": (WIDE | {"decoder_hidden_size": 16, "decoder_num_hidden_layers": 1}, "ViT", SQUASHED, 16),
    "CLIPModel": ({"vision_config": WIDE, "text_config": TEXT}, "CLIP", CROPPED, 16),
    "SiglipModel": ({"vision_config": WIDE, "text_config": TEXT}, "Siglip", SQUASHED, 16),
    "SwinModel": ({"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1], "window_size": 2}, "ViT", SQUASHED, 16),
    "ResNetForImageClassification": (CNN | {"embedding_size": 8}, "ConvNext", CONVNEXT, 16),
    "ConvNextModel": (CNN | {"num_stages": 2}, "ConvNext", CONVNEXT, 16),
}


@pytest.fixture
def transformers():
    import transformers

    return transformers


@pytest.fixture
def publish(transformers):
    def save(name="Dinov2Model"):
        settings, kind, sizes, _ = FAMILIES[name]
        cls = getattr(transformers, name)
        model = cls(cls.config_class(**settings)).eval()
        processor = getattr(transformers, f"{kind}ImageProcessor")(**sizes, image_mean=[0.2, 0.5, 0.7])
        model.save_pretrained("published")
        processor.save_pretrained("published")
        return model, processor

    return save


def features_of(model, pixels):
    network = model.base_model if "For" in type(model).__name__ else getattr(model, "vision_model", model)
    network.config.mask_ratio = 0.0
    output = network(pixels)
    pooled = output.get("pooler_output")
    return (output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)).detach()


def normalised(pixels, processor):
    return (pixels - torch.tensor(processor.image_mean)[:, None, None]) / torch.tensor(processor.image_std)[
        :, None, None
    ]


def change(file, **entries):
    Path("published", file).write_text(json.dumps(json.loads(Path("published", file).read_text()) | entries))


@pytest.mark.parametrize("name", FAMILIES)
def test_features_are_the_librarys_own_before_and_after_an_export(publish, transformers, name):
    (model, processor), pixels, image = publish(name), torch.rand(2, 3, 32, 32), photo(90, 61)
    encoder, expected = load_encoder("published"), features_of(model, normalised(pixels, processor))
    torch.testing.assert_close(encoder(pixels)["features"], expected)
    assert encoder(pixels)["patches"].shape[1] == FAMILIES[name][3]
    assert encoder(pixels)["patches"].equal(encoder(pixels)["patches"])

    image.save("image.png")
    prepared = processor(image, return_tensors="pt")["pixel_values"]
    found, wanted = torch.from_numpy(ssltk.embed("published", "image.png").features), features_of(model, prepared)
    assert (found - wanted).norm() < 0.01 * wanted.norm()

    export(TimmEncoder(CONTEXT, model="published", size="best"), Path("out"), CONTEXT, {})
    exec("\n".join(encoder.snippet(Path("out"))), names := {})
    rounding = 0.02 if "DINOv3" in name else 1e-5  # Its processor resizes floats, and the export's resizes bytes.
    exported = names["processor"](image, return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(exported, prepared, atol=rounding, rtol=0)
    torch.testing.assert_close(features_of(names["model"], normalised(pixels, processor)), expected)


@pytest.mark.parametrize("name", ["Dinov2Model", "ViTForImageClassification", "ResNetForImageClassification"])
def test_a_tensor_that_is_missing_added_or_reshaped_is_refused_by_name(publish, name):
    publish(name)
    weights = load_file("published/model.safetensors")
    key = next(key for key in weights if re.search(r"(projection|embedder\.convolution)\.weight", key))
    others, end = {other: x for other, x in weights.items() if other != key}, ".".join(key.split(".")[-3:])
    for changed, message in (
        (others, f"lack .*{end}"),
        (weights | {"extra.gamma_": torch.ones(3)}, "no place for extra.gamma_"),
        (others | {key: weights[key][1:].clone()}, f"another shape for .*{end}"),
    ):
        save_file(changed, "published/model.safetensors", {"format": "pt"})
        with pytest.raises(ssltk.UserError, match=message):
            load_encoder("published")


def test_a_pooler_that_is_not_stored_is_not_drawn_at_random(publish):
    (model, processor), pixels = publish("ViTModel"), torch.rand(2, 3, 32, 32)
    weights = load_file("published/model.safetensors")
    save_file({key: x for key, x in weights.items() if "pooler" not in key}, "published/model.safetensors")
    expected = model(normalised(pixels, processor)).last_hidden_state[:, 0]
    torch.testing.assert_close(load_encoder("published")(pixels)["features"], expected)


@pytest.mark.parametrize(
    ("file", "entries", "message"),
    [
        ("config.json", {"auto_map": {"AutoModel": "own.Model", "AutoConfig": "own.Config"}}, "never runs remote code"),
        (
            "preprocessor_config.json",
            {"auto_map": {"AutoImageProcessor": "own.P"}, "image_processor_type": "P"},
            "code",
        ),
        ("config.json", {"is_encoder_decoder": True}, "is no image encoder"),
        ("config.json", {"model_type": "tomorrows"}, "this transformers lacks"),
        ("preprocessor_config.json", {"image_processor_type": "MobileViTImageProcessor"}, "cannot follow it"),
        ("preprocessor_config.json", None, "has no preprocessor_config.json"),
    ],
)
def test_what_cannot_be_followed_is_refused_and_no_code_runs(publish, file, entries, message):
    publish()
    Path("published/own.py").write_text(f"open({str(Path('ran').absolute())!r}, 'w')")
    change(file, **entries) if entries else Path("published", file).unlink()
    with pytest.raises(ssltk.UserError, match=message):
        load_encoder("published")
    assert not Path("ran").exists()


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation", "_attn_implementation_internal"])
def test_a_config_cannot_choose_a_kernel_to_fetch(publish, key):
    publish()
    change("config.json", **{key: "somebody/kernel"})
    assert load_encoder("published").model.network.config._attn_implementation == "sdpa"


def test_a_module_from_python_gets_its_processors_normalisation(publish, transformers):
    (model, processor), pixels = publish("ViTForImageClassification"), torch.rand(2, 3, 32, 32)
    module, expected = (
        transformers.AutoModel.from_pretrained("published"),
        features_of(model, normalised(pixels, processor)),
    )
    torch.testing.assert_close(load_encoder(module)(pixels)["features"], expected)
    module.layernorm = torch.nn.Identity()  # The library could not rebuild it now.
    export(TimmEncoder(ssltk.Context(size=32), model=module), Path("out"), ssltk.Context(size=32), {"model": module})
    torch.testing.assert_close(
        load_encoder("out")(pixels)["features"], features_of(module, normalised(pixels, processor))
    )


def test_patches_come_row_by_row_from_a_frame_that_is_no_square(publish):
    (model, processor), pixels = publish("Dinov2WithRegistersModel"), torch.rand(2, 3, 16, 40)
    expected = model(normalised(pixels, processor)).last_hidden_state[:, 5:]
    torch.testing.assert_close(load_encoder("published", 40)(pixels)["patches"], expected)


def test_a_hidden_patch_has_no_effect(publish):
    publish()
    encoder, pixels, mask = TimmEncoder(CONTEXT, model="published"), torch.rand(2, 3, 16, 16), torch.eye(2, 4).bool()
    changed = pixels.clone()
    changed[:, :, :8, 8:] = 0  # The second patch, which only the second image hides.
    before, after = (encoder.forward_masked(x, mask, None)["features"] for x in (pixels, changed))
    assert before.isclose(after).all(1).tolist() == [False, True]


@pytest.mark.parametrize("name", ["Dinov2Model", "ResNetForImageClassification"])
def test_other_bands_see_grey_as_before_and_the_anchor_shares_frozen_stages(publish, name):
    publish(name)
    change("preprocessor_config.json", image_mean=[0.5] * 3, image_std=[0.5] * 3)
    context, grey = ssltk.Context(size=32, channels=6), torch.rand(2, 1, 32, 32)
    export(TimmEncoder(context, model="published"), Path("out"), context, {})
    expected = load_encoder("published")(grey.expand(-1, 3, -1, -1))["features"]
    torch.testing.assert_close(load_encoder("out")(grey.expand(-1, 6, -1, -1))["features"], expected, atol=1e-4, rtol=0)
    assert last_frozen_stage(TimmEncoder(CONTEXT, model="published").eval(), CONTEXT)


def test_checkpointing_keeps_the_gradients(publish):
    publish()
    pixels, gradients = torch.rand(2, 3, 16, 16), []
    for checkpointing in (False, True):
        encoder = TimmEncoder(CONTEXT, model="published", checkpointing=checkpointing)
        encoder(pixels)["features"][:, 0].sum().backward()
        gradients.append([parameter.grad for parameter in encoder.parameters() if parameter.requires_grad])
    assert encoder.model.network.is_activation_checkpointing
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("name", ["Dinov2Model", "ResNetForImageClassification"])
def test_it_conforms(publish, name):
    publish(name)
    check_encoder(TransformersEncoder, model="published")


def test_adapt_needs_only_the_models_name_and_its_snippet_gives_its_features(publish, images):
    model, processor = publish()
    overrides = {"data.train": images / "val", "encoder.model": "published", "output": "run", "train.batch_size": 18}
    results = ssltk.train("adapt", overrides | {"evaluation.report": False, "evaluation.baselines": ["published"]})
    assert results["run"]["size"] == results["verdict"]["start"]["size"] == 32
    exec("\n".join(results["run"]["snippet"]), names := {})
    before, after = model.state_dict(), names["model"].state_dict()
    assert {key[:15] for key in after if not after[key].equal(before[key])} == {
        "encoder.layer.2",
        "layernorm.weigh",
        "layernorm.bias",
    }
    pixels = torch.rand(2, 3, 32, 32)
    features = features_of(names["model"], normalised(pixels, processor))
    if "whitening" in names:
        features = torch.nn.functional.linear(features, **names["whitening"])
    torch.testing.assert_close(load_encoder("run")(pixels)["features"], features, atol=1e-3, rtol=0)
    assert ssltk.export("run", "model.onnx").exists()


def test_a_whitening_lies_beside_the_weights(publish):
    publish()
    encoder, pixels = TimmEncoder(CONTEXT, model="published", whiten=True).eval(), torch.rand(40, 3, 16, 16)
    export(encoder.ending_in(half_whitening(encoder(pixels)["features"].detach())), Path("out"), CONTEXT, {})
    expected = torch.nn.functional.linear(encoder(pixels)["features"], **load_file("out/whitening.safetensors"))
    torch.testing.assert_close(load_encoder("out")(pixels)["features"], expected)
    export(load_encoder("out").ending_in(None), Path("out"), CONTEXT, {})
    assert not Path("out/whitening.safetensors").exists()


def test_distill_takes_one_as_the_teacher_and_as_the_student(publish, images):
    publish()
    overrides = {"data.train": images / "val", "encoder.model": "published", "head.teacher": "published"}
    overrides |= {"views.size": 16, "train.steps": 20, "train.log_every": 5, "evaluation.report": False}
    ssltk.train("distill", overrides | {"output": "run"})
    losses = [json.loads(line)["loss"] for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert losses[-1] < losses[0]
    assert ssltk.embed("run", images / "val").features.shape == (36, 16)
