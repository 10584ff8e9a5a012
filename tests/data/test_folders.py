from pathlib import Path

import pytest
from collection import numbered, write_tar
from hypothesis import given
from hypothesis import strategies as st

from ssltk import UserError
from ssltk.data.sources.folders import label_by_path
from ssltk.data.sources import open_source

NAME = st.text("abé犬 .[]#1", min_size=1, max_size=4).map(lambda text: f"x{text}y")


def lay_out(*names):
    for name in names:
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).write_bytes(numbered(0))


def read(spec="set", layout="auto"):
    return [(record.key, record.domain, record.label) for record in open_source(spec, layout).records()]


@given(st.lists(st.tuples(NAME, NAME, NAME), min_size=1, max_size=5))
def test_classes_and_domains_come_from_the_path(triples):
    def names(layout, *order):
        paths = ["/".join(triple[index] for index in order) for triple in triples]
        return [(record.domain, record.label) for record in label_by_path(Path(), paths, layout)]

    assert names("auto", 0, 1, 2) == names("class/domain", 1, 0, 2) == [(domain, label) for domain, label, _ in triples]
    assert names("auto", 1, 2) == names("class", 1, 0, 2) == [(None, label) for _, label, _ in triples]
    assert names("domain", 0, 2) == [(domain, None) for domain, _, _ in triples]
    assert names("auto", 2) == names("flat", 0, 1, 2) == [(None, None)] * len(triples)


def test_odd_names_are_read_litter_is_ignored_and_other_types_are_counted():
    wanted = ["a/IMG.JPG", "a/img.v1 [2].png", "a/no_extension", "a/wrong.dat", "a/猫.png"]
    lay_out(
        *wanted, "a/._IMG.JPG", "a/Thumbs.db", ".hidden/x.png", "__MACOSX/a/x.png", "a/x.HEIC", "a/y.heic", "a/z.CR2"
    )
    assert [key for key, _, _ in read()] == wanted
    assert str(open_source("set")).endswith("left out for their type: 2 .heic, 1 .cr2")


def test_links_are_followed_but_not_in_circles():
    lay_out("a/1.png")
    Path("set/b").symlink_to("a")
    Path("set/a/up").symlink_to("..")
    assert read() == [("a/1.png", None, "a"), ("b/1.png", None, "b")]


def test_a_table_of_sources_names_the_domains_and_classes_match_by_name():
    lay_out("one/cafe\u0301/1.png", "two/caf\u00e9/1.png", "two/bar/1.png")
    source = open_source({"photo": "set/one", "sketch": "set/two"})
    assert (source.domains, source.classes) == (("photo", "sketch"), ("bar", "café"))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a/1.png", "a/b/2.png"], "cannot tell what the folders.*a/1.png and a/b/2.png"),
        (["a/b/c/1.png"], "cannot tell"),
        (["train/a/1.png", "val/a/1.png"], "holds the splits train, val"),
        (["notes.txt"], "found no images.*1 .txt"),
    ],
)
def test_an_ambiguous_or_empty_folder_is_refused(names, message):
    lay_out(*names)
    with pytest.raises(UserError, match=message):
        read()


def test_a_folder_of_both_images_and_shards_is_refused():
    lay_out("preview.png")
    write_tar("set/0.tar", {"a.png": numbered(1)})
    with pytest.raises(UserError, match="both images"):
        read()
    assert read("set/*.tar") == [("a", None, None)]
