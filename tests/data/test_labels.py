import hashlib
import json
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
        (
            ["007", "7", "7.0", "1", "1,000", "NA", "NaN"],
            "auto",
            {"7": 3, "1": 1, "1,000": 1},
            "NA, NaN means no label",
        ),
        (["None", "na", "1.5", "1.50"], "auto", {"None": 1, "na": 1, "1.5": 1, "1.50": 1}, "4 classes"),
        (["-1", "-1.0", "0", "1"], "auto", {"0": 1, "1": 1}, "-1 means no label"),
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


def test_a_literal_source_is_read_and_fingerprinted_as_format_1_did():
    as_table(["", "", ""])
    Path("t.csv").write_text("path,label,split\n0.png,NA,train\n1.png,-1,test\n2.png,0.0,test")
    write_tar("s.tar", {"a.png": b"x", "a.mask.png": b"y", "a.json": json.dumps({"label": -1}).encode()})
    source = open_source(["t.csv", "s.tar"], data=Data(literal=True))
    assert [record.label for record in source.records()] == ["NA", "-1", "0", None, None]
    facts = [(f"{n}.png", label, None, None, len(numbered(n))) for n, label in enumerate(["NA", "-1", "0"])]
    text = "".join(map(ascii, [*facts, ("s.tar", 10240, None)]))
    assert source.fingerprint_of_format_1() == hashlib.sha1(text.encode()).hexdigest()
