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
from ssltk.commands import features
from ssltk.commands.cache import Cache
from ssltk.data.records import Record


@pytest.fixture
def computed(monkeypatch):
    """Gives the keys of the images that were decoded since it was last asked."""
    keys, frame = [], features.frame

    def counting(*arguments):
        for record, pixels in frame(*arguments):
            keys.append(record.key)
            yield record, pixels

    def since():
        found = keys.copy()
        keys.clear()
        return found

    monkeypatch.setattr(features, "frame", counting)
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
    ssltk.embed(pixels, moved)
    assert computed() == []


def test_a_changed_image_is_noticed_although_its_size_and_date_are_the_same(pixels, photos, computed, monkeypatch):
    monkeypatch.setattr(features, "LARGE_FILE_BYTES", 0)
    monkeypatch.setattr(features, "SETTLED_SECONDS", -1)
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
    with closing(Cache()) as cache:
        for batch in range(30):
            cache.put({f"{batch} {index}".encode(): bytes(1000) for index in range(100)})
        assert list(cache.get([b"0 0", b"29 0"])) == [b"29 0"]
        assert 0.5e6 < cache.file.stat().st_size <= 1e6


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
