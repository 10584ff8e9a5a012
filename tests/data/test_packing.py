import csv
import io
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
import webdataset
from collection import encoded, numbered, photo, write_tar
from hypothesis import given
from hypothesis import strategies as st

from ssltk import UserError
from ssltk.data import packer
from ssltk.data.bands import choose_bands
from ssltk.data.decoder import decode
from ssltk.data.packer import pack
from ssltk.data.sources import open_source
from ssltk.recipe.settings import Data

NAME = st.text("ab犬 .,;[]'\"", max_size=4).map(lambda text: f"x{text}y")


@given(st.dictionaries(NAME, st.tuples(st.none() | NAME, st.none() | NAME), min_size=1, max_size=8), st.integers(1, 5))
def test_what_is_packed_reads_back_the_same(rows, shard_images):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        expected = {f"{key}.png": (numbered(index), *names) for index, (key, names) in enumerate(rows.items())}
        with (folder / "t.csv").open("w", newline="", encoding="utf-8") as table:
            csv.writer(table).writerows(
                [("path", "label", "domain"), *((key, *row[1:]) for key, row in expected.items())]
            )
        for key, row in expected.items():
            (folder / key).write_bytes(row[0])
        pack(str(folder / "t.csv"), folder / "out", shard_images=shard_images)
        source = open_source(str(folder / "out"))
        assert source.count() == open_source(str(folder / "t.csv")).count()
        assert {x.path: (x.content, x.label, x.domain) for x in source.records()} == expected


def test_shards_are_shuffled_and_webdataset_reads_them(images):
    pack(str(images / "train"), Path("out"), shard_images=24)
    manifest = json.loads(Path("out/manifest.json").read_text())
    assert (manifest["ssltk_shards"], manifest["count"], manifest["domains"]) == (1, 96, {"day": 48, "night": 48})
    assert all(len(shard["classes"]) == 3 for shard in manifest["shards"])
    samples = list(webdataset.WebDataset("out/shard-{00000..00003}.tar", shardshuffle=False))
    assert [list(manifest["classes"])[int(x["cls"])] for x in samples] == [
        json.loads(x["json"])["label"] for x in samples
    ]
    assert len(samples) == 96


def test_only_images_over_the_maximum_side_are_changed():
    Path("in").mkdir()
    small = encoded(photo(30, 20))
    Path("in/small.png").write_bytes(small)
    photo(400, 200).save("in/large.jpg")
    pack("in", Path("out"), max_side=50)
    contents = {record.path: record.content for record in open_source("out").records()}
    assert contents["small.png"] == small
    assert decode(contents["large.jpg"]).size == (50, 25)


def test_an_existing_set_is_never_overwritten(images):
    pack(str(images / "val"), Path("out"))
    with pytest.raises(UserError, match="never overwrites"):
        pack(str(images / "train"), Path("out"))
    assert open_source("out").count().images == 36


def test_an_interrupted_pack_leaves_nothing(images, monkeypatch):
    def interrupt(*arguments):
        assert not Path("out").exists()
        raise KeyboardInterrupt

    monkeypatch.setattr(packer, "write_manifest", interrupt)
    with pytest.raises(KeyboardInterrupt):
        pack(str(images / "val"), Path("out"))
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: Path("out/shard-00001.tar").unlink(), "shard-00001.tar is in the manifest but is missing"),
        (lambda: Path("out/shard-00001.tar").write_bytes(b"\0" * 1024), "shard-00001.tar has 1,024 bytes"),
        (lambda: _edit('"count": 20', '"count": 21'), "holds 20 images, where 21 were counted"),
        (lambda: _edit('"ssltk_shards": 1', '"ssltk_shards": 2'), "needs a newer ssltk"),
    ],
)
def test_shards_are_held_to_their_manifest(images, damage, message):
    pack(str(images / "val"), Path("out"), shard_images=20)
    damage()
    with pytest.raises(UserError, match=message):
        list(open_source("out").records())


def _edit(old, new):
    Path("out/manifest.json").write_text(Path("out/manifest.json").read_text().replace(old, new))


@pytest.mark.parametrize(("dtype", "bands"), [("uint8", 1), ("uint8", 3), ("uint8", 4), ("int16", 1), ("float32", 13)])
def test_arrays_are_packed_without_loss(dtype, bands):
    arrays = np.random.default_rng(0).uniform(0, 250, (6, 16, 16, bands)).astype(dtype)
    np.savez("set.npz", images=arrays, labels=np.arange(6))
    pack("set.npz", Path("out"))
    before, after = (choose_bands(open_source(spec), Data()) for spec in ("set.npz", "out"))
    assert before == after
    for record in open_source("out").records():
        np.testing.assert_array_equal(after.load(record.content), before.load(arrays[int(record.label)]))


def test_shrinking_keeps_bands_depth_and_nodata():
    values = np.zeros((2, 4, 5), np.int16)
    values[:, 0], values[:, 1], values[:, 2:], values[0, 0, 4] = 1000, 3000, -1, -1
    Path("in").mkdir()
    tifffile.imwrite(
        "in/a.tif", values, planarconfig="contig", photometric="minisblack", extratags=[(42113, "s", 0, "-1")]
    )
    pack("in", Path("out"), max_side=2)
    [record] = open_source("out").records()
    with tifffile.TiffFile(io.BytesIO(record.content)) as file:
        assert file.asarray().tolist() == [[[2000, 2000, 2000, 2000, 2333], [-1] * 5]]
        assert (file.pages.first.dtype, file.pages.first.nodata) == (np.int16, -1)


def test_a_sorted_tar_is_shuffled_across_shards():
    members = {}
    for number in range(40):
        members |= {f"{number}.png": numbered(number), f"{number}.cls": b"%d" % (number // 20)}
    pack(write_tar("sorted.tar", members), Path("out"), shard_images=20)
    source = open_source("out")
    assert [len(part.counts.classes) for part in source.parts] == [2, 2]
    assert {x.path: x.content for x in source.records()} == {str(number): numbered(number) for number in range(40)}


@pytest.mark.parametrize(
    ("labels", "minus_one", "classes"),
    [([-1, 1], "auto", {"-1", "1"}), ([-1, 0, 1], "auto", {"0", "1"}), ([-1, 0, 1], "class", {"-1", "0", "1"})],
)
def test_minus_one_means_after_packing_what_it_meant_before(labels, minus_one, classes):
    for label in labels:
        Path(f"{label}.png").write_bytes(numbered(label + 1))
    Path("t.csv").write_text("path,label\n" + "".join(f"{label}.png,{label}\n" for label in labels))
    pack("t.csv", Path("out"), data=Data(minus_one=minus_one))
    assert {record.label for record in open_source("out").records()} - {None} == classes


def test_a_file_that_appears_in_the_folder_meanwhile_is_kept(images, monkeypatch):
    Path("out").mkdir()
    monkeypatch.setattr(packer, "write_manifest", lambda *_: Path("out/notes.txt").write_text("mine"))
    with pytest.raises(UserError, match="did not write it"):
        pack(str(images / "val"), Path("out"))
    assert [file.name for file in Path().rglob("*")] == ["out", "notes.txt"]
