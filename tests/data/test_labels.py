import zipfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from collection import numbered, write_tar

from ssltk.data.packer import pack
from ssltk.data.sources import open_source
from ssltk.recipe.settings import Data


def as_folders(labels):
    for index, label in enumerate(labels):
        Path("set", label).mkdir(parents=True, exist_ok=True)
        Path("set", label, f"{index}.png").write_bytes(numbered(index))
    return "set"


def as_zip(labels):
    with zipfile.ZipFile("set.zip", "w") as archive:
        for index, label in enumerate(labels):
            archive.writestr(f"{label}/{index}.png", numbered(index))
    return "set.zip"


def as_table(labels):
    for index in range(len(labels)):
        Path(f"{index}.png").write_bytes(numbered(index))
    Path("t.csv").write_text("path,label\n" + "".join(f'{index}.png,"{x}"\n' for index, x in enumerate(labels)))
    return "t.csv"


def as_shard(labels):
    pairs = [((f"{n}.png", numbered(n)), (f"{n}.cls", label.encode())) for n, label in enumerate(labels)]
    return write_tar("s.tar", dict(member for pair in pairs for member in pair))


def as_parquet(labels):
    pyarrow.parquet.write_table(pyarrow.table({"image": [numbered(0)] * len(labels), "label": labels}), "s.parquet")
    return "s.parquet"


def as_array(labels):
    return np.zeros((len(labels), 8, 8), np.uint8), labels


@pytest.mark.parametrize("make", [as_folders, as_zip, as_table, as_shard, as_parquet, as_array])
@pytest.mark.parametrize(
    ("labels", "minus_one", "classes", "note"),
    [
        (["None", "na", "1.5", "1.50"], "auto", {"None": 1, "na": 1, "1.5": 1, "1.50": 1}, "4 classes"),
        (["-1", "0", "1"], "auto", {"0": 1, "1": 1}, "-1 means no label"),
        (["-1", "1"], "auto", {"-1": 1, "1": 1}, "-1 is a class"),
        (["-1", "0", "cat"], "auto", {"-1": 1, "0": 1, "cat": 1}, "-1 is a class"),
        (["-1", "0", "1"], "class", {"-1": 1, "0": 1, "1": 1}, "-1 is a class"),
        (["-1", "1"], "unlabelled", {"1": 1}, "-1 means no label"),
    ],
)
def test_every_kind_of_source_reads_a_label_alike(make, labels, minus_one, classes, note):
    source = open_source(make(labels), data=Data(minus_one=minus_one))
    read = sorted(record.label for record in source.records() if record.label)
    assert read == sorted(source.count().classes.elements())
    assert source.count().classes == classes
    assert note in str(source)


@pytest.mark.parametrize("make", [as_table, as_shard, as_parquet, as_array])
def test_cells_are_read_as_a_spreadsheet_may_have_saved_them(make):
    source = open_source(make(["007", "7", "7.0", "0", "1,000", "NA", "NaN", "-1.0"]))
    assert source.count().classes == {"7": 3, "0": 1, "1,000": 1}
    assert "NA, NaN means no label" in str(source)


def test_minus_one_is_judged_by_the_whole_of_a_sorted_stream():
    assert open_source(as_shard(["-1"] * 100 + ["1"] * 100 + ["0"])).classes == ("0", "1")


@pytest.mark.parametrize(("labels", "minus_one"), [(["-1", "1"], "auto"), (["-1", "0", "1"], "class")])
def test_packing_keeps_minus_one_as_a_class(labels, minus_one):
    pack(as_table(labels), Path("out"), data=Data(minus_one=minus_one))
    assert sorted(record.label for record in open_source("out").records()) == labels


@pytest.mark.parametrize("make", [as_table, as_shard])
def test_a_sample_keeps_the_labelled_images(make):
    source = open_source(make(["" if index % 10 else "a" for index in range(100)]))
    assert sorted(record.label or "" for record in source.sample(15)) == [""] * 5 + ["a"] * 10
    assert [record.label for record in source.sample(4)] == ["a"] * 4


@pytest.mark.parametrize("make", [as_table, as_shard, as_zip])
def test_hidden_labels_are_gone_from_every_way_of_reading(make):
    source = open_source(make(["a", "a", "b"]))
    secret = next(source.records()).digest()
    rest = source.without_labels(lambda record: record.digest() == secret)
    assert [record.label for record in rest.records()] == [None, "a", "b"]
    assert [record.label for _, record in rest.parts[0].select(lambda index: True)] == [None, "a", "b"]
    assert (rest.count().labelled, source.count().labelled) == (2, 3)
    assert rest.fingerprint() == source.fingerprint()


@pytest.mark.parametrize("make", [as_folders, as_zip, as_table, as_shard, as_parquet, as_array])
def test_only_cells_are_respelt_unless_the_spelling_is_set(make):
    spec, exact = make(["007", "7", "NA", "True", "unlabelled"]), {"007": 1, "7": 1, "NA": 1, "True": 1}
    cells = {"7": 2, "true": 1}
    found = [open_source(spec, data=Data(spelling=x)).count().classes for x in ("auto", "cells", "exact")]
    assert found == [exact if make in (as_folders, as_zip) else cells, cells, exact | {"unlabelled": 1}]


def test_a_tables_label_is_the_folders_class_that_it_names():
    folders, table = as_folders(["007", "NA", "1.0", "01"]), as_table(["007", "7", "NA", "NaN", "1", "01"])
    expected = ["007", "007", "NA", None, "1", "01"]  # A plain 1 may be either of two folders.
    assert [record.label for record in open_source([table, folders]).records()][:6] == expected
    assert [record.label for record in open_source(table).beside(open_source(folders)).records()] == expected


def test_packing_keeps_the_names_of_folders():
    pack(as_folders(["007", "NA", "7"]), Path("out"))
    assert open_source("out").count().classes == {"007": 1, "NA": 1, "7": 1}


def test_reading_a_part_changes_its_source_and_not_the_part():
    source = open_source(as_shard(["a"] * 100))
    [part] = source.parts
    assert len(list(source.records())) == source.length == 100 and part.length is None
