import csv
import io
import json
from itertools import count
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ssltk import UserError
from ssltk.data.sources import open_source
from ssltk.recipe.settings import Data

CLEAN = "path,label,domain\nimg/a.png,cat,photo\nimg/b é.png,7,sketch\n"


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def opened(text, name="t.csv", split="train", **options):
    touch("img/a.png", "img/b é.png")
    Path(name.partition("#")[0]).write_bytes(text if isinstance(text, bytes) else text.encode())
    return open_source(name, data=Data(**options), split=split)


def read(text, name="t.csv", split="train", **options):
    return list(opened(text, name, split, **options).records())


def pairs(*arguments, **options):
    return [(record.key, record.label) for record in read(*arguments, **options)]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("path,label,domain", '"Path"," LABEL ",Domain'),
        CLEAN.replace("\n", "\n,,\n\n"),
        CLEAN.replace("\n", ",,\n"),
        "My pictures, 2027,,\n\n" + CLEAN,
        CLEAN.replace("img/", ".\\img\\"),
        CLEAN.replace("7", "7.0"),
        CLEAN + CLEAN,
        'domain,notes,path,label\nphoto,"x,\ny",img/a.png,cat\nsketch,,img/b é.png,7',
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r").encode("mac_roman"),
        CLEAN.replace("path,label", "File Name,Class"),
        CLEAN.replace("path", "scan"),
        CLEAN.replace(".png", ""),
        CLEAN.replace("img/", ""),
        CLEAN.replace("img/", "").replace(".png", ""),
        CLEAN.replace("img/a.png", "IMG/A.PNG"),
        CLEAN.replace("7", "007"),
        "Image list\n" + CLEAN,
        CLEAN.replace("7", "7E+00"),
        CLEAN + "Total,2,\nExported by me\n",
        CLEAN.replace("domain\n", "domain\n,(name),(name)\n# checked\n"),
        CLEAN.replace(".png", "") + "TOTAL,2,\n",
        ",id,path,label,domain\n0,0,img/a.png,cat,photo\n1,1,img/b é.png,7,sketch",
    ],
    ids=count(),
)
def test_a_table_as_spreadsheets_save_it_equals_the_clean_one(text):
    found = [(record.key, record.label, record.domain) for record in read(text)]
    assert found == [("img/a.png", "cat", "photo"), ("img/b é.png", "7", "sketch")]


def test_several_labels_and_difficult_ones():
    [record] = read("path,labels,difficult\nimg/a.png,cat | dog,bird")
    assert (record.labels, record.difficult) == (("cat", "dog"), ("bird",))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("scan,label\nx,cat", "no column named 'path'"),
        ("path,lable\nimg/a.png,cat", "Did you mean 'label'"),
        (CLEAN.replace("domain", "Label"), "two columns named 'label'"),
        (CLEAN + "img/a.png,dog,photo", "lines 2 and 4 say different things"),
        (CLEAN + ",dog,photo", "line 4: the row has no path"),
        (CLEAN + "img/c.png,dog,photo", "line 4: there is no file img/c.png"),
        (CLEAN.replace(".png", "") + "c,dog,photo", "line 4: there is no file c"),
        (CLEAN.replace("cat", "cat,dog"), "line 2: the row does not fit"),
        (CLEAN.replace("cat", '"cat'), "close every quote"),
        ('path,labels\nimg/a.png,"a|b\nimg/b é.png,a', "close every quote"),
        (CLEAN.replace("7", "Cat"), "both 'Cat' and 'cat'"),
        (CLEAN.encode("utf-16-le"), "CSV UTF-8"),
        ("path,age,note\nimg/a.png,3,x", "which column.*age, note.*data.columns"),
        ("img/a.png,cat,x\nimg/b é.png,dog,y", "data.columns = {label = 1}"),
        ("path,label,split\nimg/a.png,a,0\nimg/b é.png,b,1", "has the splits 0, 1.*t.csv#0,1"),
    ],
    ids=count(),
)
def test_an_ambiguous_table_is_refused_with_the_cause(text, message):
    with pytest.raises(UserError, match=message):
        read(text)


@given(
    labels=st.lists(st.sampled_from(["chêne", "a b", "12", "x;y", "x,y", 'q"q', ""]), min_size=2, max_size=2),
    delimiter=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    case=st.sampled_from([str.lower, str.upper, str.title]),
    title=st.sampled_from([[], [["Labels of my images"], []], [["Saved", "2027"]]]),
)
def test_any_way_of_saving_gives_the_same_labels(labels, delimiter, encoding, case, title):
    text, keys = io.StringIO(), ["img/a.png", "img/b é.png"]
    rows = [*title, [case("label"), case("path")], *zip(labels, keys, strict=True), ["", ""]]
    csv.writer(text, delimiter=delimiter).writerows(rows)
    assert pairs(text.getvalue().encode(encoding)) == [(key, x or None) for key, x in zip(keys, labels, strict=True)]


@pytest.mark.parametrize(
    ("name", "text", "columns"),
    [
        ("t.csv", "scan,dx,rater\nimg/a.png,0,x\nimg/b é.png,1,x", {"path": "scan", "label": "dx"}),
        ("t.csv", "scan,label,dx\nimg/a.png,x,0\nimg/b é.png,x,1", {"path": 0, "label": 2}),
        ("t.csv", "img/a.png,0\nimg/b é.png,1", {}),
        ("t.csv", "a,0\nb é,1", {}),
        ("t.txt", "img/a.png 0\nimg/b é.png 1", {}),
        ("t.txt", "a.png\t5\t0\nb é.png\t6\t1", {"label": 2}),
        ("t.csv", "image,0,1\na,1.0,0.0\nb é,0.0,1.0", {}),
        ("t.jsonl", '{"image": "img/a.png", "label": 0}\n\n{"label": 1.0, "image": "img/b é.png"}', {}),
    ],
)
def test_other_shapes_of_table(name, text, columns):
    assert pairs(text, name, columns=columns) == [("img/a.png", "0"), ("img/b é.png", "1")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.png\tn01\t0\nb é.png\tn02\t5", "it has 1, 2.*label = 1"),
        ("path,species,diagnosis\nimg/a.png,x,ill\nimg/b é.png,x,well", "it has species, diagnosis"),
        ("path,m,f,dx\n" + "img/a.png,1,0,ill\nimg/b é.png,0,1,well\n" * 2, 'label = "dx".*labels = "m.f"'),
    ],
)
def test_a_guess_displaces_no_other_column_that_could_be_the_label(text, message):
    with pytest.raises(UserError, match=message):
        read(text)


def test_a_class_beside_its_number_is_no_rival_and_marked_columns_can_be_named():
    assert opened("path,species,target\nimg/a.png,x,0\nimg/b é.png,y,1").classes == ("0", "1")
    text = "path,m,f,dx\nimg/a.png,1,0,ill\nimg/b é.png,0,1,well"
    assert opened(text, columns={"labels": "m|f"}).classes == ("f", "m")


def test_a_table_that_ssltk_wrote_is_read_back_whatever_the_sources_columns_are_called():
    touch("-x.png")
    found = pairs("key,label,confidence\n'-x.png,'+ve,0.9", columns={"label": "dx", "group": "patient"})
    assert found == [("-x.png", "+ve")]


def test_several_marked_columns_are_several_labels():
    assert [x.labels for x in read("path,cat,dog\nimg/a.png,1,1\nimg/b é.png,0,0")] == [("cat", "dog"), ()]


def test_test_rows_stay_out_of_training():
    touch("img/c.png")
    text = "path,class,split,age\nimg/a.png,x,Train,1\nimg/b é.png,y,valid,2\nimg/c.png,z,test,3"
    source = opened(text)
    assert (source.classes, source.has_validation_split) == (("x",), True)
    assert "ignored columns: age; the split train, without test, valid" in str(source)
    assert opened(text, split="val").classes == ("y",)
    assert opened(text, split=None).classes == ("x", "y", "z")
    assert opened(text, "t.csv#val,test").classes == ("y", "z")


def test_ids_are_found_in_the_folder_of_the_tables_own_split():
    touch("train_images/007.jpg", "test_images/007.jpg", "test_images/8.jpg")
    assert pairs("id,label\n7,a", "train.csv") == [("train_images/007.jpg", "a")]
    with pytest.raises(UserError, match=r"both in test_images and in train_images.*data\.root"):
        read("id,label\n7,a")
    assert pairs("id,label\n7,a", root="test_images") == [("007.jpg", "a")]
    with pytest.raises(UserError, match="there is no file 8"):
        read("id,label\n8,a", "train.csv")


def test_ids_may_be_spread_over_several_folders():
    touch("part1/x.jpg", "part2/y.jpg")
    assert pairs("image_id,label\nx,a\ny,b") == [("part1/x.jpg", "a"), ("part2/y.jpg", "b")]


def test_one_file_under_two_paths_is_one_image():
    absolute = Path("img/a.png").absolute()
    assert pairs(f"path,label\n{absolute},7\nimg/a.png,7.0") == [("img/a.png", "7")]
    with pytest.raises(UserError, match="lines 2 and 3 say different things"):
        read(f"path,label\n{absolute},cat\nimg/a.png,dog")


def test_a_labels_column_with_one_in_each_row_is_the_label():
    assert pairs("path,labels\nimg/a.png,cat\nimg/b é.png,") == [("img/a.png", "cat"), ("img/b é.png", None)]


def test_a_split_column_is_told_by_its_values():
    assert pairs("path,label,fold\nimg/a.png,x,train\nimg/b é.png,y,test") == [("img/a.png", "x")]
    assert len(read("path,label,set\nimg/a.png,x,A\nimg/b é.png,y,B")) == 2


def test_a_list_without_a_header_neither_invents_labels_nor_loses_its_first_row():
    touch(*(f"{number}.png" for number in range(4)))
    assert opened("".join(f"{number + 1} {number}.png\n" for number in range(4)), "t.txt").classes == ()
    assert opened("0,photo\n1,sketch\n2,photo").count().classes == {"photo": 2, "sketch": 1}


def test_a_table_finds_the_images_folder_beside_its_own():
    touch("images/1.png", "annotations/t.csv")
    assert pairs("id,label\n1,x", "annotations/t.csv") == [("../images/1.png", "x")]


@pytest.mark.parametrize(
    "start",
    [
        "/data/upload/3/",
        "/data/local-files/?d=project/img/",
        "http://localhost:8080/data/upload/3/",
        "gs://bucket/img/",
        "C:\\Users\\me\\img\\",
    ],
)
def test_paths_of_another_machine_or_of_a_labelling_tool_are_found_here(start):
    name = "b%20%C3%A9.png" if "?" in start or "://" in start else "b é.png"
    text = f"annotation_id,choice,id,image\n1,x,1,{start}a.png\n2,y,2,{start}{name}"
    assert pairs(text, columns={"label": "choice"}) == [("img/a.png", "x"), ("img/b é.png", "y")]


def test_another_machines_test_images_are_not_taken_from_the_training_folder():
    touch("train/1.png")
    with pytest.raises(UserError, match="there is no file"):
        read("path,label\n/kaggle/input/test/1.png,x")


SETS = [("rust",), ("scab",), ("scab", "rust"), ("spot",), ("rust", "spot")]


def listed(header, spell, **options):
    touch(*(f"{number}.png" for number in range(len(SETS))))
    text = io.StringIO()
    csv.writer(text).writerows([("image", header), *((f"{n}.png", spell(x)) for n, x in enumerate(SETS))])
    return [record.classes for record in read(text.getvalue(), **options)]


@pytest.mark.parametrize(
    "spell",
    [
        *(separator.join for separator in (" ", ";", ", ", "|")),
        lambda names: str(list(names)),
        lambda names: str(list(names)).replace(",", ""),
        lambda names: json.dumps({"choices": names}) if names[1:] else names[0],
    ],
    ids=count(),
)
def test_several_labels_are_read_however_they_are_listed(spell):
    assert listed("labels", spell) == listed("tags", spell, columns={"labels": "tags"}) == SETS


def test_a_label_that_may_be_several_is_asked_about_and_a_name_of_two_words_is_not():
    with pytest.raises(UserError, match=r"whether 'scab rust' in t\.csv is one label or several.*\{labels = .label"):
        listed("label", " ".join)
    assert listed("label", " ".join, columns={"label": "label"})[2] == ("scab rust",)
    assert listed("label", "|".join) == listed("label", " ".join, columns={"labels": "label"}) == SETS
    assert listed("labels", lambda names: f"leaf {names[0]}")[0] == ("leaf rust",)
    with pytest.raises(UserError, match='labels = "Finding Labels"'):
        listed("Finding Labels", "|".join)


def test_words_that_only_combine_are_asked_about_even_under_labels():
    names = [f"{state} {fruit}" for state in ("fresh", "rotten") for fruit in ("apple", "pear", "plum")]
    touch(*(f"{name}.png" for name in names))
    text = "path,labels\n" + "".join(f"{name}.png,{name}\n" for name in names)
    with pytest.raises(UserError, match="one label or several"):
        read(text)
    assert [len(opened(text, columns={role: "labels"}).classes) for role in ("label", "labels")] == [6, 5]


def test_a_list_of_flags_marks_the_classes():
    found = listed("labels", lambda names: [int(name in names) for name in ("rust", "scab", "spot")])
    assert found == [("0",), ("1",), ("0", "1"), ("2",), ("0", "2")]


def test_a_table_of_urls_is_refused_without_showing_them():
    with pytest.raises(UserError, match=r"^t\.csv, line 2: the image is at a URL\. [^@]*$"):
        read("path,label\nhttps://me:secret@example.invalid/z.png,x")


@pytest.mark.parametrize(
    ("labels", "groups", "are_groups"),
    [("aabb", "pqrr", True), ("aabb", "pqpq", False), ("abcc", "pqrr", False)],
    ids=["patients", "a study's two arms", "families of classes"],
)
def test_a_column_called_group_is_taken_unasked_only_if_it_could_divide_the_set(labels, groups, are_groups):
    touch(*(f"{row}.png" for row in range(4)))
    text = "path,label,group\n" + "".join(f"{row}.png,{labels[row]},{groups[row]}\n" for row in range(4))
    unasked, named, without = (
        opened(text),
        opened(text, columns={"group": "group"}),
        opened(text, columns={"group": ""}),
    )
    assert all(bool(record.group) == are_groups for record in unasked.records())
    assert all(record.group for record in named.records())
    assert unasked.fingerprint() == without.fingerprint()  # A run that began before groups were read goes on.
