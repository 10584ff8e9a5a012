"""Features are computed once, and again whenever the images or the model change."""

import os
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from collection import photo

import ssltk
from ssltk import UserError
from ssltk.data.records import Record
from ssltk.inference import cache, features
from ssltk.inference.cache import Cache
from ssltk.inference.framing import Framing


@pytest.fixture
def computed(monkeypatch):
    """Gives the keys of the images that were decoded since it was last asked."""
    keys, read = [], Framing.read

    def counting(framing, record, bands):
        image = read(framing, record, bands)
        keys.append(record.key)
        return image

    def since():
        found = keys.copy()
        keys.clear()
        return found

    monkeypatch.setattr(Framing, "read", counting)
    return since


@pytest.fixture
def photos():
    for index in range(12):
        Path(f"photos/{index % 2}").mkdir(parents=True, exist_ok=True)
        photo(seed=index).save(f"photos/{index % 2}/{index}.bmp")
    return Path("photos")


def test_every_command_reuses_the_features_even_after_a_move(pixels, photos, computed, monkeypatch):
    monkeypatch.setattr(features, "STORED_AT_ONCE", 5)
    ssltk.predict(pixels, photos, photos)
    assert len(computed()) == 12
    moved = shutil.move(photos, "moved")
    ssltk.predict(pixels, moved, moved)
    ssltk.neighbours(pixels, moved, ["0/0.bmp"])
    ssltk.embed(pixels, moved, overrides={"train.precision": "auto"})
    ssltk.evaluate(pixels, {"data.train": moved})
    assert computed() == []


def test_a_download_is_scored_once_for_all_runs(finished, train, computed):
    train(f"evaluation.baselines=['{finished}']", "views.size=24", "train.steps=1")
    assert len(computed()) == 2 * (96 + 36)
    train(f"evaluation.baselines=['{finished}']", "views.size=24", "train.steps=2", "output=second")
    assert len(computed()) == 96 + 36


def test_features_of_one_precision_are_not_taken_for_another(photos):
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 16))
    rough, exact = (
        ssltk.embed(module, photos, overrides=["views.size=8", *x]).features for x in (["train.precision=bf16"], [])
    )
    assert torch.tensor(rough).bfloat16().float().equal(torch.tensor(rough))
    assert 1e-5 < np.abs(rough - exact).max() < 0.02


def test_a_value_that_was_damaged_in_the_cache_is_computed_again(pixels, photos, computed):
    expected = ssltk.embed(pixels, photos).features
    [file] = Path(os.environ["SSLTK_CACHE"]).iterdir()
    file.write_bytes(file.read_bytes().replace(expected[3].tobytes(), bytes(expected[3].nbytes)))
    computed()
    assert np.array_equal(ssltk.embed(pixels, photos).features, expected)
    assert len(computed()) == 1


def test_a_changed_image_is_noticed_although_its_size_and_date_are_the_same(pixels, photos, computed, monkeypatch):
    monkeypatch.setattr(cache, "LARGE_FILE_BYTES", 0)
    monkeypatch.setattr(cache, "SETTLED_SECONDS", -1)
    before = ssltk.embed(pixels, photos).features
    computed()
    with monkeypatch.context() as patch:
        patch.delattr(Record, "digest")  # An untouched file is not read again.
        assert np.array_equal(ssltk.embed(pixels, photos).features, before)
    file = photos / "0" / "0.bmp"
    status = file.stat()
    while file.stat().st_ctime_ns == status.st_ctime_ns:
        photo(seed=99).save(file)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = ssltk.embed(pixels, photos).features
    assert computed() == ["0/0.bmp"]
    assert (after != before).any(1).tolist() == [True] + [False] * 11


def test_changed_weights_code_or_scaling_are_noticed(pixels, photos, monkeypatch):
    first = ssltk.embed(pixels, photos).features
    with torch.no_grad():
        pixels.scale *= 2
    np.testing.assert_allclose(ssltk.embed(pixels, photos).features, 2 * first)
    np.testing.assert_allclose(
        ssltk.embed(pixels, photos, overrides=["data.range=[0, 510]"]).features, first, atol=0.01
    )
    forward = type(pixels).forward
    monkeypatch.setattr(type(pixels), "forward", lambda self, x: -forward(self, x))
    np.testing.assert_allclose(ssltk.embed(pixels, photos).features, -2 * first)


def test_an_unreadable_image_is_skipped_alike_on_the_second_call(pixels, photos, capsys):
    (photos / "0" / "1_broken.png").write_bytes(b"\x89PNG\r\n\x1a\n cut")
    first, second = ssltk.embed(pixels, photos), ssltk.embed(pixels, photos)
    assert len(first.keys) == 12
    assert np.array_equal(first.features, second.features)
    assert np.array_equal(first.features[-1], ssltk.embed(pixels, photos / first.keys[-1]).features[0])
    assert capsys.readouterr().out.count("1_broken.png") == 2
    with pytest.raises(UserError, match="1 of 13 images cannot be read"):
        ssltk.embed(pixels, photos, overrides=["data.max_skipped=0"])


def test_the_cache_stays_within_its_limit_and_keeps_the_newest(monkeypatch):
    monkeypatch.setenv("SSLTK_CACHE_GB", "0.001")
    with closing(Cache()) as stored:
        for batch in range(30):
            stored.put({f"{batch} {index}".encode(): bytes(1000) for index in range(100)})
        assert list(stored.get([b"0 0", b"29 0"])) == [b"29 0"]
        assert 0.5e6 < stored.file.stat().st_size <= 1e6


def test_with_no_cache_nothing_is_kept_and_a_call_still_computes_once(pixels, photos, computed, monkeypatch):
    monkeypatch.setenv("SSLTK_CACHE_GB", "0")
    ssltk.predict(pixels, photos, photos)
    assert len(computed()) == 12
    assert not any(Path(os.environ["SSLTK_CACHE"]).glob("*"))


def test_a_damaged_or_unwritable_cache_costs_only_the_reuse(pixels, photos, computed, monkeypatch, capsys):
    expected = ssltk.embed(pixels, photos).features
    [file] = Path(os.environ["SSLTK_CACHE"]).iterdir()
    file.write_bytes(b"no database" * 1000)
    for _ in range(3):
        computed()
        assert np.array_equal(ssltk.embed(pixels, photos).features, expected)
    assert computed() == []
    monkeypatch.setenv("SSLTK_CACHE", "photos/0/0.bmp/cache")
    assert np.array_equal(ssltk.embed(pixels, photos).features, expected)
    assert capsys.readouterr().out.count("cannot use the cache") == 2
