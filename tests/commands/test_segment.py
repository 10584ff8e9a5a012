import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tifffile
from marked import COLOURS, SMALL, fit_briefly, patch_model, save, scene, write_scenes
from PIL import Image
from sklearn.metrics import jaccard_score
from torch import nn

import ssltk


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    fit_briefly(monkeypatch)


def miou(true, given):
    return jaccard_score(np.ravel(true), np.ravel(given), average="macro")


def test_each_image_gets_a_mask_of_its_size_in_the_given_values_and_the_promise_holds():
    values = np.array([10, 20, 30])
    write_scenes("few", range(6), values)
    mosaic = [np.vstack([np.hstack([scene(3 * y + x)[part] for x in (10, 11, 12)]) for y in (0, 1)]) for part in (0, 1)]
    save("few/images/no_mask.png", scene(9)[0])
    save("new/<b>/large.png", mosaic[0])
    save("new/a.bmp", scene(20)[0])
    save("new/a.png", scene(21)[0])
    save("new/dot.png", scene(22)[0][:1, :1])
    found = ssltk.segment(patch_model(), "few", "new", "out", overrides=SMALL)
    assert list(found.keys) == ["<b>/large.png", "a.bmp", "a.png", "dot.png"]
    assert [file.as_posix() for file in found.masks[1:3]] == ["out/a.png", "out/a.png.png"]
    large, one, _, dot = (np.asarray(Image.open(file)) for file in found.masks)
    assert dot.shape == (1, 1) and miou(values[scene(20)[1]], one) > 0.8
    assert found.miou == pytest.approx(miou(values[mosaic[1]], large), abs=0.1) and list(found.iou) == [
        "10",
        "20",
        "30",
    ]
    assert "&lt;b&gt;/large.png" in Path("out.html").read_text()
    save("out/a.png", 0 * one)
    with pytest.raises(ssltk.UserError, match="edited"):
        ssltk.segment(patch_model(), "few", "new", "out", overrides=SMALL)


def test_deep_bands_are_segmented_and_one_group_promises_nothing():
    for seed in range(3):
        pixels, classes = scene(seed)
        save(f"set/masks/{seed}.png", classes)
        Path("set/images").mkdir(exist_ok=True)
        bands = np.dstack([pixels, pixels[..., :2]]) * np.uint16(20)
        tifffile.imwrite(f"set/images/{seed}.tif", bands, photometric="minisblack", planarconfig="contig")
    Path("set.csv").write_text(
        "path,mask,site\n" + "".join(f"set/images/{x}.tif,set/masks/{x}.png,A\n" for x in (0, 1))
    )
    options = SMALL | {"data.columns.group": "site"}
    found = ssltk.segment(nn.Sequential(nn.Conv2d(5, 24, 4, 4)), "set.csv", "set/images/2.tif", overrides=options)
    assert found.miou is None and miou(scene(2)[1], found.masks[0]) > 0.7


def test_what_cannot_be_right_is_refused():
    write_scenes("few", range(2))
    for labelled, out, message in (("few/masks", None, "has no masks"), ("few", "few/more", "would be read as part")):
        with pytest.raises(ssltk.UserError, match=message):
            ssltk.segment(patch_model(), labelled, "few/images", out, overrides=SMALL)
    save("few/masks/1.png", scene(1)[1][:20])
    with pytest.raises(ssltk.UserError, match=r"masks.1\.png is 32 x 20 px"):
        ssltk.segment(patch_model(), "few", "few", overrides=SMALL)


@pytest.mark.libraries
def test_the_onnx_file_gives_the_commands_mask():
    write_scenes("few", range(3), COLOURS)
    pixels = scene(9)[0]
    [expected] = ssltk.segment(patch_model(), "few", pixels[None], overrides=SMALL).masks
    session = onnxruntime.InferenceSession(ssltk.export(patch_model(), "model.onnx", "few", overrides=SMALL))
    [[mask]] = session.run(["mask"], {"pixels": pixels.transpose(2, 0, 1)[None] / np.float32(255)})
    names = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    assert (np.array([list(bytes.fromhex(name[1:])) for name in names])[mask] == expected).mean() > 0.995


def test_a_run_on_a_set_with_masks_gets_a_verdict_by_them(train):
    write_scenes("set/train", range(4)), write_scenes("set/val", range(10, 18))
    results = train("data.train=set/train", "data.val=set/val", "train.steps=1", "train.batch_size=4")
    assert (results["verdict"]["evaluator"], results["verdict"]["images"]) == ("segmentation", 8)
    scores = results["segmentation"]
    assert scores["miou"] == pytest.approx(np.mean(list(scores["iou"].values()))) and scores["miou"] > 0.4
    assert scores["interval"][0] <= scores["miou"] - scores["untrained"]["miou"] <= scores["interval"][1]
