"""Deep and many-band sets, from their files to a run's scores and features."""

import json
from pathlib import Path

import numpy as np
import pytest
import tifffile

import ssltk

RNG = np.random.default_rng(0)


def write_set(root, make, count=48, **options):
    for index in range(count):
        file = Path(root, str(index % 2), f"{index}.tif")
        file.parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(file, make(index % 2), photometric="minisblack", **options)


def trained_on(train, make, **options):
    for root in ("train", "val"):
        write_set(root, make, **options)
    return train(
        f"data.train={Path('train').absolute()}",
        f"data.val={Path('val').absolute()}",
        "views.augmentations.color_jitter=false",
        "encoder.args={channels = [32, 32, 32, 32], stem_width = 32}",
    )


def test_exposure_in_16_bits_tells_the_class_and_embed_uses_the_recorded_range(train):
    results = trained_on(train, lambda kind: (RNG.random((16, 16)) * (1000, 4000)[kind]).astype(np.uint16))
    assert results["knn"]["top1"] > 0.9
    [[low, high]] = json.loads(Path("run/encoder/ssltk.json").read_text())["extras"]["bands"]["ranges"]
    assert (low, high) == pytest.approx((0, 4000), abs=5)
    whole, dim = (dict(zip(*ssltk.embed("run", source), strict=True)) for source in ("val", "val/0"))
    np.testing.assert_allclose(dim["0.tif"], whole["0/0.tif"], atol=1e-5)


def test_the_class_may_lie_in_band_8_of_13(train, capsys):
    def make(kind):
        return (RNG.integers(0, 1000, (16, 16, 13)) + 3000 * kind * np.eye(13)[7]).astype(np.uint16)

    assert trained_on(train, make, planarconfig="contig")["knn"]["top1"] > 0.9
    assert "13 channels" in capsys.readouterr().out
