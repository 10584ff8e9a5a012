import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import timm
import torch
from collection import photo, write_numbered_shards
from PIL import Image
from torch import nn

import ssltk
from ssltk import UserError


def as_array(files):
    return np.stack([np.asarray(Image.open(file)) for file in files])


def test_embed_writes_keys_and_features(finished, images, command):
    assert command("embed", finished, images / "val", "out.npz") == 0
    arrays = np.load("out.npz")
    assert sorted(arrays["keys"]) == sorted(x.relative_to(images / "val").as_posix() for x in images.glob("val/*/*/*"))
    assert arrays["features"].shape == (36, 16)
    assert ssltk.embed(finished, write_numbered_shards("shards", [3]), layer="layer1").keys.tolist() == ["0", "1", "2"]


def test_packed_images_lead_back_to_their_files(finished, images, command):
    loose = dict(zip(*ssltk.embed(finished, images / "val"), strict=True))
    assert command("pack", images / "val", "shards", "--shard-images", 10) == 0
    ssltk.embed(finished, "shards", "out.npz")
    arrays = np.load("out.npz")
    assert len(set(arrays["keys"])) == 36
    np.testing.assert_allclose(arrays["features"], [loose[path] for path in arrays["paths"]], atol=1e-5)


def test_embed_replaces_its_own_file_and_no_other(finished, images):
    ssltk.embed(finished, images / "val", "out.npz")
    ssltk.embed(finished, images / "val" / "day", "out.npz")
    assert len(np.load("out.npz")["keys"]) == 18
    np.savez("mine.npz", keys=[1], features=[2], notes=[3])
    Path("text.npz").write_text("mine")
    for name in ("mine.npz", "text.npz"):
        before = Path(name).read_bytes()
        with pytest.raises(UserError, match="did not write it"):
            ssltk.embed(finished, images / "val", name)
        assert Path(name).read_bytes() == before


def test_a_failed_embed_keeps_the_old_file(finished, images, monkeypatch):
    def full_disk(stream, **arrays):
        stream.write(b"half")
        raise OSError(28, "No space left on device")

    ssltk.embed(finished, images / "val", "out.npz")
    before = Path("out.npz").read_bytes()
    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(UserError, match="No space left"):
        ssltk.embed(finished, images / "val", "out.npz")
    assert [(file.name, file.read_bytes()) for file in Path().glob("*.*z*")] == [("out.npz", before)]


def test_an_array_and_a_dataset_give_the_features_of_the_files(finished, images):
    keys, expected = ssltk.embed(finished, images / "val")
    array = as_array(images / "val" / key for key in keys)
    dataset = torch.utils.data.TensorDataset(torch.from_numpy(array).permute(0, 3, 1, 2), torch.arange(36) % 3)
    for source in (array, dataset):
        np.testing.assert_allclose(ssltk.embed(finished, source).features, expected, atol=1e-5)


def test_a_module_is_used_in_eval_mode_and_left_as_it_was():
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    array = np.random.default_rng(0).integers(0, 256, (5, 12, 12, 3), dtype=np.uint8)
    found = ssltk.embed(module, array, overrides={"views.size": 12}).features
    assert module.training
    assert module[1].num_batches_tracked == 0
    expected = module.eval()(torch.from_numpy(array).permute(0, 3, 1, 2) / 255).detach()
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_timm_module_gets_timms_own_transform():
    model, image = timm.create_model("test_resnet", num_classes=0).eval(), photo(200, 180)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(transform(image)[None]).detach()
    np.testing.assert_allclose(ssltk.embed(model, [image]).features, expected, atol=0.01 * expected.abs().max())


def test_every_set_is_scaled_by_the_range_that_the_run_recorded(train):
    values = np.random.default_rng(0).integers(0, 1000, (16, 16, 16, 5), dtype=np.uint16)
    for folder, scale in (("bright", 4), ("dim", 1)):
        Path(folder).mkdir()
        for index, image in enumerate(values):
            tifffile.imwrite(f"{folder}/{index:02}.tif", image * scale, photometric="minisblack", planarconfig="contig")
    train("data.train=bright", "train.steps=1", "data.range=[0, 4000]", "data.channels=[4, 0, 1, 2]")
    model = timm.create_model("local-dir:run/encoder", pretrained=True).eval()
    config = timm.data.resolve_model_data_config(model)
    pixels = (torch.tensor(values[..., [4, 0, 1, 2]] / 4000).float() - torch.tensor(config["mean"])) / torch.tensor(
        config["std"]
    )
    expected = model(pixels.permute(0, 3, 1, 2)).detach()
    for name in ("run", "run/encoder"):
        np.testing.assert_allclose(ssltk.embed(name, "dim").features, expected, atol=1e-4)
    assert len(ssltk.neighbours("run", "dim", ["00.tif"], 3, "sheet.png")[0]) == 3
    with pytest.raises(UserError, match="trained on 4 channels, and 2 are chosen"):
        ssltk.embed("run", "dim", overrides=["data.channels=[0, 1]"])


def test_an_export_of_format_1_scales_each_deep_image_by_itself_and_a_new_one_does_not(finished):
    dim = np.random.default_rng(0).integers(0, 1000, (16, 16), dtype=np.uint16)
    shutil.copytree(finished / "encoder", "old", ignore=shutil.ignore_patterns("ssltk.json"))
    config = json.loads(Path("old/config.json").read_text())
    config["model_args"] |= {"num_classes": 0, "in_chans": 3}  # As format 1 has them. timm 1.1 leaves them out.
    Path("old/config.json").write_text(json.dumps(config))
    (old, old_bright), (new, new_bright) = (
        ssltk.embed(x, np.stack([dim, 4 * dim])).features for x in ("old", finished)
    )
    np.testing.assert_allclose(old, old_bright, atol=0.01)
    assert np.abs(new - new_bright).max() > 0.05


def test_each_command_takes_a_tables_columns_and_root(finished, images, command):
    files = sorted(images.glob("val/*/*/*"))
    rows = [f"{file.relative_to(images / 'val').as_posix()},{file.parent.name}" for file in files]
    Path("table.csv").write_text("\n".join(["scan,dx", *rows]))
    settings = [f"--set=data.root={images / 'val'}", "--set=data.columns={path='scan', label='dx'}"]
    Path("new.csv").write_text("\n".join(["scan", *(row.split(",")[0] for row in rows[:5])]))
    assert command("embed", finished, "table.csv", "out.npz", *settings) == 0
    assert command("neighbours", finished, "table.csv", files[0], *settings) == 0
    assert command("predict", finished, "table.csv", "new.csv", "out.csv", *settings) == 0
    assert command("pack", "table.csv", "shards", *settings) == 0
    assert len(np.load("out.npz")["keys"]) == 36
    assert len(Path("out.csv").read_text().splitlines()) == 6
    assert set(ssltk.predict(finished, "shards", "shards").labels) == {"across", "down", "plain"}


def test_aligned_features_lose_their_domains_stored_mean_and_a_new_source_its_own(aligned, images):
    def units(source):
        keys, features = ssltk.embed(aligned, source, overrides=["data.align_domains=false"])
        return keys, features / np.linalg.norm(features, axis=1, keepdims=True)

    (train_keys, train_units), (keys, val_units) = units(images / "train"), units(images / "val")
    means = {name: train_units[np.char.startswith(train_keys, name)].mean(0) for name in ("day", "night")}
    expected = val_units - [means[key.split("/")[0]] for key in keys]
    for name in (aligned, aligned / "encoder"):
        np.testing.assert_allclose(ssltk.embed(name, images / "val").features, expected, atol=1e-4)
    day = val_units[:18]
    np.testing.assert_allclose(ssltk.embed(aligned, images / "val" / "day").features, day - day.mean(0), atol=1e-4)
    shutil.copytree(images / "val" / "day" / "across", "unlabelled/day")
    np.testing.assert_allclose(ssltk.embed(aligned, "unlabelled").features, expected[:6], atol=1e-4)


def test_aligning_a_set_with_no_domains_is_refused(finished, images):
    with pytest.raises(UserError, match="have no domains"):
        ssltk.embed(finished, images / "val" / "day", overrides=["data.align_domains=true"])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("unfinished", "has not finished"),
        ("runs/nothing", "is no run folder"),
        ("resnet188", "Did you mean 'resnet18'"),
        ("resnet18.a1_in2k", "Did you mean 'resnet18.a1_in1k'"),
        ("ssltk_alexnet", "no pretrained weights"),
        ("hf-hub:nobody/nothing", "cannot .*nobody/nothing.*huggingface.co"),
        (io.BytesIO(), "the model is a BytesIO"),
    ],
)
def test_a_model_that_cannot_be_had_is_named(finished, images, model, message):
    shutil.copytree(finished, "unfinished", ignore=shutil.ignore_patterns("results.json"))
    with pytest.raises(UserError, match=message):
        ssltk.embed(model, images / "val")


def test_a_run_folders_plugins_are_not_run_by_using_it(finished, images):
    shutil.copytree(finished, "sent")
    Path("sent/trap.py").write_text("open('owned', 'w')")
    Path("sent/recipe.toml").write_text('plugins = ["trap.py"]\n' + (finished / "recipe.toml").read_text())
    assert len(ssltk.embed("sent", images / "val").keys) == 36
    assert not Path("owned").exists()
