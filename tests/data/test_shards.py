import pickle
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
    assert set(source.census.classes.values()) == {300}
    assert source.census.domains == {"synthetic-ink": 1000, "synthetic-outline": 1000, "synthetic-plain": 1000}
    assert open_source("sample:fashion/val").census.classes == source.census.classes
