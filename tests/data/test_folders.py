from itertools import product
from pathlib import Path

import pytest
from collection import numbered, write_tar
from hypothesis import given
from hypothesis import strategies as st

from ssltk import UserError
from ssltk.data.sources import layouts, open_source

NAME = st.text("abé犬 .[]#1", min_size=1, max_size=4).map(lambda text: f"x{text}y")


def lay_out(*names):
    for name in names:
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).write_bytes(numbered(0))


def read(spec="set", layout="auto"):
    return [(record.key, record.domain, record.label) for record in open_source(spec, layout).records()]


@given(*[st.sets(NAME, min_size=1, max_size=3)] * 2)
def test_classes_and_domains_come_from_the_path(domains, classes):
    pairs = list(product(domains, classes))

    def names(layout, pattern):
        paths = [pattern.format(domain=domain, label=label) for domain, label in pairs]
        found = layouts.interpret("set", paths, layout).names
        return [tuple(map(found[layouts.folder_of(path)].get, ("domain", "class"))) for path in paths]

    assert names("auto", "{domain}/{label}/1.png") == names("class/domain", "{label}/{domain}/1.png") == pairs
    assert names("auto", "{label}/1.png") == names("class", "{label}/{domain}/1.png") == [(None, x) for _, x in pairs]
    assert names("domain", "{domain}/1.png") == [(domain, None) for domain, _ in pairs]
    assert names("auto", "1.png") == names("flat", "{domain}/{label}/1.png") == [(None, None)] * len(pairs)


def test_odd_names_are_read_litter_is_ignored_and_other_types_are_counted():
    wanted = ["a/IMG.JPG", "a/img.v1 [2].png", "a/no_extension", "a/wrong.dat", "a/猫.png"]
    lay_out(*wanted, "a/._IMG.JPG", "a/Thumbs.db", ".hidden/x.png", "__MACOSX/a/x.png", "a/x.NEF", "a/y.nef", "a/z.CR2")
    assert [key for key, _, _ in read()] == wanted
    assert str(open_source("set")).endswith("left out for their type: 2 .nef, 1 .cr2")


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


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["n01/images/1.png", "n02/images/2.png"], ["n01", "n02"]),
        (["images/cat/1.png", "images/dog/2.png"], ["cat", "dog"]),
        (["train/cat/1.png", "train/dog/2.png"], ["cat", "dog"]),
        (["train2017/1.png"], [None]),
        (["images_001/images/1.png", "images_002/images/2.png"], [None, None]),
        (["HAM_images_part_1/1.png", "HAM_images_part_2/2.png"], [None, None]),
        (["00000/1.png", "00000_stats.json", "00001/2.png", "00001_stats.json"], [None, None]),
        (["00000/1.png", "00000.parquet", "00001/2.png", "00001.parquet"], [None, None]),
        (["00000/1.png", "00001/2.png"], ["00000", "00001"]),
        (["bus/1.png", "test_tube/2.png", "train/3.png"], ["bus", "test_tube", "train"]),
        (["bullet_train/1.png", "freight_train/2.png"], ["bullet_train", "freight_train"]),
        (["invalid/1.png", "valid/2.png"], ["invalid", "valid"]),
        (["cat_images/1.png", "dog_images/2.png"], ["cat_images", "dog_images"]),
        (["cat/1.png", "unlabeled/2.png"], ["cat", None]),
        (["_unlabeled/4.png", "cat/1.png", "no_label/2.png", "unlabelled images/3.png"], [None, "cat", None, None]),
        (["no/1.png", "no_label/1.png", "yes/2.png"], ["no", None, "yes"]),
        (["crooked_label/1.png", "no_label/2.png"], ["crooked_label", "no_label"]),
        (["gloves/1.png", "gowns/1.png", "masks/1.png"], ["gloves", "gowns", "masks"]),
        (["benign/1.png", "benign/1_mask.png", "normal/face_mask.png"], ["benign", "normal"]),
    ],
)
def test_only_folders_that_are_classes_become_labels(names, labels):
    lay_out(*[name for name in names if name.endswith(".png")])
    for name in names:
        Path("set", name).touch()
    assert [(domain, label) for _, domain, label in read()] == [(None, label) for label in labels]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train2017/1.png", "val2017/2.png"], "splits train2017, val2017"),
        (["seg_train/a/1.png", "seg_test/a/2.png", "seg_pred/3.png"], "splits seg_pred, seg_test, seg_train"),
        (["Train Images/1.png", "TestSet/2.png"], "holds the splits"),
        (["cat/train/1.png", "cat/test/2.png"], "set/cat holds the splits"),
        (["part_1/1.png", "part_2/2.png"], "whether part_1, part_2 in set are classes"),
        (["a/1.png", "a/new/2.png", "b/3.png", "b/new/4.png"], "cannot tell.*data.layout"),
        (["a/new/1.png", "a/old/2.png", "b/new/3.png", "b/old/4.png", "c/5.png"], "cannot tell.*data.layout"),
        (["rgb/1.png", "masks/1.png"], 'whether masks in set holds the masks of rgb.*"flat" for masks, or to "class"'),
        (["a/a_B02.tif", "a/a_B8A.tif", "b/b_B02.tif", "b/b_B8A.tif"], "a/a_B02.tif and a/a_B8A.tif.*two bands of one"),
        (["1_red.png", "1_green.png"], "two images, or two bands"),
        (["ill/p1/1.png", "ill/p2/1.png", "well/p3/1.png"], "ill is a domain and p1 a class, or ill is a class"),
    ],
)
def test_splits_and_two_readings_are_asked_about(names, message):
    lay_out(*names)
    with pytest.raises(UserError, match=message):
        read()


def test_a_layout_settles_what_may_be_masks_or_bands():
    lay_out("gloves/1_red.png", "gloves/1_blue.png", "masks/1_red.png", "masks/1_blue.png")
    assert [label for _, _, label in read(layout="class")] == ["gloves", "gloves", "masks", "masks"]
    assert [record.mask.parent.name for record in open_source("set", "flat").records()] == ["masks", "masks"]


@pytest.mark.parametrize(
    ("names", "advised"),
    [
        ([f"{kind}_{number}.jpg" for kind in ("scratches", "patches") for number in range(4)], True),
        (["JPEGImages/1.jpg", "Annotations/1.xml"], True),
        ([f"IMG_{number}.jpg" for number in range(8)], False),
    ],
)
def test_labels_in_names_or_in_xml_get_the_advice_to_write_a_table(names, advised):
    lay_out(*names)
    assert ("write a table" in str(open_source("set"))) == advised


def test_a_split_is_named_after_a_hash_at_any_depth():
    lay_out("cat/train/1.png", "cat/valid/2.png", "dog/train/3.png", "dog/valid/4.png")
    assert read("set#val") == [("cat/valid/2.png", None, "cat"), ("dog/valid/4.png", None, "dog")]
    with pytest.raises(UserError, match=r"unknown split 'trian'\. Did you mean 'train'"):
        read("set#trian")
    with pytest.raises(UserError, match="has no splits"):
        read("set/cat/train#train")


def test_loose_images_beside_each_domains_classes_have_no_label():
    lay_out("a/cat/1.png", "a/2.png", "b/cat/3.png", "a/dog/4.png", "b/dog/5.png")
    assert [found for found in read() if found[2] != "dog"] == [
        ("a/2.png", "a", None),
        ("a/cat/1.png", "a", "cat"),
        ("b/cat/3.png", "b", "cat"),
    ]


def test_a_list_of_files_is_labelled_as_their_folder_and_named_briefly():
    names = [f"{'ab'[index % 2]}/{index}.png" for index in range(50)]
    lay_out(*names)
    source = open_source([f"set/{name}" for name in names])
    assert str(source) == "set/a/0.png + 49 more: 50 images, 2 classes (a 25, b 25)"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", "file_name,label\nx/1.png,cat\n2.png,dog"),
        ("metadata.jsonl", '{"file_name": "x/1.png", "label": "cat"}\n{"file_name": "2.png", "label": "dog"}'),
        ("_classes.csv", "filename, cat, dog\nx/1.png, 1, 0\n2.png, 0, 1"),
    ],
)
def test_a_metadata_table_labels_its_folder_and_unlisted_images_stay(name, text):
    lay_out("train/x/1.png", "train/2.png", "train/y/3.png")
    Path("set/train", name).write_text(text)
    assert [label for _, _, label in read("set/train")] == [label for _, _, label in read()] == ["dog", "cat", None]


def test_metadata_of_captions_leaves_the_labels_to_the_folders():
    lay_out("a/1.png", "b/2.png")
    Path("set/metadata.csv").write_text("file_name,text\na/1.png,A cat\nb/2.png,A dog")
    assert [label for _, _, label in read()] == ["a", "b"]


def test_metadata_keeps_its_test_rows_out_even_without_labels():
    lay_out("1.png", "2.png")
    Path("set/metadata.csv").write_text("file_name,label,split\n1.png,a,train\n2.png,b,test")
    assert (read(), read("set#test")) == ([("1.png", None, "a")], [("2.png", None, "b")])
    assert read(layout="flat") == [("1.png", None, None)]


def test_a_link_to_itself_is_named_and_never_a_traceback():
    lay_out("1.png")
    Path("set/2.png").symlink_to("2.png")
    Path("set/loop").symlink_to("loop")
    source = open_source("set")
    assert [record.key for record in source.records()] == ["1.png", "2.png"]
    assert len(source.fingerprint()) == 40
    with pytest.raises(UserError, match="set/loop is a link to loop, which leads"):
        read("set/loop/inside")


def test_the_same_names_in_two_folders_get_keys_that_lead_back():
    lay_out("one/a/1.png", "two/a/1.png")
    assert [key for key, _, _ in read(["set/one", "set/two"])] == ["one/a/1.png", "two/a/1.png"]


def test_split_folders_with_metadata_of_their_own_are_not_merged():
    lay_out("train/1.png", "test/1.png")
    for split in ("train", "test"):
        Path("set", split, "metadata.csv").write_text(f"file_name,label\n1.png,{split}ed")
    with pytest.raises(UserError, match="holds the splits test, train"):
        read()
    assert read("set#test") == [("test/1.png", None, "tested")]
    assert open_source("set", split=None).classes == ("tested", "trained")
