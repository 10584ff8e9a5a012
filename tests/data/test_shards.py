import json
import pickle
import random
import shutil
import tarfile
from pathlib import Path

import pytest
from collection import Trap, numbered, write_numbered_shards, write_tar

from ssltk import UserError
from ssltk.data.sources import open_source

PNG = numbered(1)


def read(spec):
    return list(open_source(spec).records())


def test_labels_and_domains_come_from_cls_and_json():
    members = {"a.png": PNG, "a.cls": b"3\n", "b.json": b'{"label": "cat", "domain": "x"}', "b.JPG": PNG, "b.cls": b"0"}
    members |= {"c.png": PNG, "c.json": b'{"labels": ["p", 2]}', "d.png": PNG, "d.txt": b"a caption"}
    found = [(x.key, x.label, x.domain, x.labels) for x in read(write_tar("s.tar", members))]
    assert found == [
        ("a", "3", None, None),
        ("b", "cat", "x", None),
        ("c", None, None, ("p", "2")),
        ("d", None, None, None),
    ]


def test_nothing_is_unpickled():
    trap = pickle.dumps(Trap())
    assert len(read(write_tar("s.tar", {"a.png": PNG, "a.pkl": trap, "a.pth": trap, "a.pyd": trap}))) == 1
    assert not Path("owned").exists()


def test_dotted_names_do_not_merge_and_apple_litter_does_not_split():
    members = {"img.v1.png": PNG, "img.v1.cls": b"1", "img.v2.png": PNG, "img.v2.cls": b"2"}
    members |= {"dir/a.png": PNG, "dir/._a.png": b"junk", "dir/a.cls": b"3"}
    assert [record.label for record in read(write_tar("s.tar", members))] == ["1", "2", "3"]


def test_gzip_under_any_name_and_keys_repeated_across_shards():
    write_tar("odd [1]/a#b?c;d.tar", {"0.png": PNG}, "w:gz")
    write_tar("odd [1]/plain.tar", {"0.png": PNG})
    assert len(read("odd [1]")) == len(read("odd [1]/*.tar")) == 2
    assert len(read("odd [1]/a#b?c;d.tar")) == 1


def test_brace_patterns_name_shards_and_a_missing_one_is_an_error():
    write_numbered_shards("s", [2, 3, 4])
    assert len(read("s/{0..1}.tar")) == 5
    with pytest.raises(UserError, match=r"nothing at s/3\.tar"):
        read("s/{0..3}.tar")


@pytest.mark.parametrize("kept", [0, 100, 512, 530, 1024, 2048, 3072])
def test_a_cut_shard_is_an_error_that_names_it(kept):
    write_tar("s.tar", {f"{index}.png": PNG for index in range(3)})
    Path("s.tar").write_bytes(Path("s.tar").read_bytes()[:kept])
    with pytest.raises(UserError, match=r"s\.tar is cut short"):
        read("s.tar")


def test_a_cut_gzip_shard_is_an_error():
    write_tar("s.tar", {f"{index}.png": numbered(index) for index in range(200)}, "w:gz")
    Path("s.tar").write_bytes(Path("s.tar").read_bytes()[:-500])
    with pytest.raises(UserError, match="cut short"):
        read("s.tar")


@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.XHDTYPE])
def test_a_huge_member_is_refused_from_its_header(kind):
    header = tarfile.TarInfo("huge.png")
    header.size, header.type = 5 << 30, kind
    Path("s.tar").write_bytes(header.tobuf())
    with pytest.raises(UserError, match=r"s\.tar: huge\.png is over the limit of 4 GiB"):
        read("s.tar")


def test_a_shard_with_no_image_is_refused_by_name():
    with pytest.raises(UserError, match=r"no images in s\.tar.*2 \.mp3"):
        read(write_tar("s.tar", {"a.mp3": b"", "b.mp3": b""}))


def test_a_sample_of_a_sorted_set_is_spread_over_all_of_it():
    chosen = [int(record.key) for record in open_source(write_numbered_shards("s", [100, 100, 100])).sample(60)]
    assert len(set(chosen)) == 60
    assert {number // 50 for number in chosen} == set(range(6))


def test_the_bundled_sample_is_balanced_and_its_manifest_is_true():
    source = open_source("sample:fashion-styles/val")
    assert set(source.count().classes.values()) == {300}
    assert source.count().domains == {"synthetic-ink": 1000, "synthetic-outline": 1000, "synthetic-plain": 1000}
    assert open_source("sample:fashion/val").count().classes == source.count().classes


def test_a_suffix_counts_by_its_last_part_in_any_case():
    members = {"a.png": PNG, "a.CLS": b"1", "b.input.png": PNG, "b.output.cls": b"2"}
    members |= {"c.png": PNG, "c.meta.JSON": b'{"label": 3}', "__meta__/logo.png": PNG}
    assert [record.label for record in read(write_tar("s.tar", members))] == ["1", "2", "3"]


def test_annotations_beside_their_images_are_no_images():
    source = open_source(write_tar("s.tar", {"a.mask.png": PNG, "a.png": PNG, "b.rgb.png": PNG, "b.depth.png": PNG}))
    assert [record.key for record in source.records()] == ["a", "b.rgb"]
    assert str(source).endswith("2 images, 1 with a mask; left out for their type: 1 .depth.png")


def test_labels_that_lie_apart_find_their_images():
    members = [x for n in range(40) for x in ((f"{n}.png", numbered(n)), (f"{n}.cls", str(n % 3).encode()))]
    random.Random(0).shuffle(members)
    source = open_source(write_tar("s.tar", dict(members)))
    assert {record.key: record.label for record in source.records()} == {str(n): str(n % 3) for n in range(40)}
    assert "left out" not in str(source)


def test_labels_that_follow_all_the_images_are_never_lost_in_silence():
    members = {f"{n}.png": PNG for n in range(100)} | {f"{n}.cls": b"1" for n in range(100)}
    assert {record.label for record in read(write_tar("s.tar", members))} == {"1"}
    with pytest.raises(UserError, match=r"lies apart from its image.*--sort=name"):
        read(write_tar("s.tar", members, "w:gz"))


def test_keys_that_repeat_across_shards_begin_with_their_shard():
    for name in "ab":
        write_tar(f"s/{name}.tar", {"0.png": PNG, "1.png": PNG})
    assert [record.key for record in read("s")] == ["a.tar/0", "a.tar/1", "b.tar/0", "b.tar/1"]


def test_keys_stay_unique_when_they_repeat_only_late():
    write_numbered_shards("s", [2] * 5)
    write_tar("s/9.tar", {"0.png": PNG})
    assert [record.key for record in read("s")] == [*map(str, range(10)), "s/9.tar/0"]


def test_timms_info_gives_the_lengths_and_keeps_the_splits_apart():
    write_numbered_shards("s", [2, 3, 4])
    splits = {"train": (["0.tar", "1.tar"], [2, 3]), "validation": (["2.tar"], [4])}
    info = {name: {"filenames": files, "shard_lengths": lengths} for name, (files, lengths) in splits.items()}
    Path("s/_info.json").write_text(json.dumps({"splits": info}))
    assert (len(read("s")), len(read("s#val")), open_source("s", split=None).length) == (5, 4, 9)
    Path("s/1.tar").write_bytes(b"never read")
    assert open_source("s/{0,2}.tar").length == 6
    write_tar("s/1.tar", {"9.png": PNG})
    with pytest.raises(UserError, match=r"1\.tar holds 1 images, where 3 were counted"):
        read("s")


def test_shards_named_by_split_are_not_merged():
    write_tar("s/train-0.tar", {"a.png": PNG})
    write_tar("s/test-0.tar", {"b.png": PNG})
    assert [[x.key for x in open_source("s", split=split).records()] for split in ("train", "val")] == [["a"], ["b"]]


@pytest.mark.parametrize(
    ("name", "message"),
    [("x.bin", "of no kind that ssltk reads"), ("x.tar", "is no tar file"), ("x.h5", "Load it in Python")],
)
def test_a_sound_file_of_another_kind_is_not_called_cut_short(name, message):
    Path(name).write_bytes(bytes(range(256)) * 8)
    with pytest.raises(UserError, match=message):
        read(name)


def test_a_tar_of_tars_says_so():
    inner = Path(write_tar("inner.tar", {"a.png": PNG})).read_bytes()
    with pytest.raises(UserError, match="holds other archives, which must be unpacked"):
        read(write_tar("s.tar", {"n01.tar": inner, "n02.tar": inner}))


@pytest.mark.parametrize("pattern", ["a{0..99999999999}.tar", "{0..9999}/{0..9999}.tar", "{a,{0..99999999999}}.tar"])
def test_a_brace_pattern_past_the_limit_is_refused_before_it_is_expanded(pattern):
    with pytest.raises(UserError, match="more than 1,000,000 shards"):
        read(pattern)


def test_the_fingerprint_survives_a_move_and_no_change():
    before = open_source(write_numbered_shards("s", [2, 30])).fingerprint()
    shutil.move("s", "t")
    assert open_source("t").fingerprint() == before
    assert open_source(write_numbered_shards("t", [2, 3])).fingerprint() != before


def test_a_pattern_takes_every_split_unless_one_is_named():
    for name in ("train-0", "more-0", "test-0"):
        write_tar(f"s/{name}.tar", {f"{name}.png": PNG})
    assert [len(read(spec)) for spec in ("s#train,more", "s/*.tar", "s/*.tar#test")] == [2, 3, 1]
    with pytest.raises(UserError, match=r"whether more-0\.tar in s is to be trained on.*'s#train' or 's#train,more'"):
        read("s")
    assert "the splits more, test, train together" in str(open_source("s/*.tar"))


def test_a_shard_in_a_folder_keeps_labels_that_come_late():
    members = {f"data/{n}.png": PNG for n in range(100)} | {"data/99.json": b'{"label": "cat"}'}
    assert open_source(write_tar("s.tar", members)).classes == ("cat",)
