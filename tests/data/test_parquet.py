import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from collection import numbered

from ssltk import UserError
from ssltk.data.sources import open_source
from ssltk.recipe.settings import Data


def write(file, columns, features=None):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    table = pyarrow.table(columns)
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features or {}}})})
    pyarrow.parquet.write_table(table, file, row_group_size=2)
    return file


def images(*numbers):
    return [{"bytes": numbered(number), "path": f"{number}.png"} for number in numbers]


def test_hugging_faces_classes_get_their_names_and_minus_one_has_none():
    features = {"kind": {"names": ["red", "green"], "_type": "ClassLabel"}}
    source = open_source(
        write("x.parquet", {"img": images(0, 1, 2), "kind": [1, 0, -1], "note": list("abc")}, features)
    )
    assert source.length == 3
    assert [(x.key, x.path, x.label, x.content) for x in source.records()] == [
        ("x.parquet/0", "0.png", "green", numbered(0)),
        ("x.parquet/1", "1.png", "red", numbered(1)),
        ("x.parquet/2", "2.png", None, numbered(2)),
    ]
    assert str(source).endswith("label from the column kind; ignored columns: note")


def test_a_list_of_classes_is_several_labels():
    features = {"labels": {"feature": {"names": ["a", "b"], "_type": "ClassLabel"}, "_type": "List"}}
    source = open_source(write("x.parquet", {"image": images(0), "labels": [[1, 0]]}, features))
    assert [record.labels for record in source.records()] == [("b", "a")]


def test_a_folder_keeps_its_splits_apart_by_name_and_a_file_by_column():
    write("set/data/train-00000-of-00001.parquet", {"image": images(0, 1)})
    write("set/data/test-00000-of-00001.parquet", {"image": images(2)})
    write("x.parquet", {"image": images(0, 1, 2), "split": ["train", "train", "test"]})
    for spec in ("set", "x.parquet"):
        assert [open_source(spec, split=split).count().images for split in ("train", "val", None)] == [2, 1, 3]


def test_two_columns_of_images_are_asked_about():
    write("x.parquet", {"before": images(0), "after": images(1)})
    with pytest.raises(UserError, match=r"which column.*before, after.*data\.columns"):
        open_source("x.parquet")
    assert open_source("x.parquet", data=Data(columns={"path": "after"})).first[0].content == numbered(1)


def test_parquet_without_images_is_a_table_of_paths():
    Path("set").mkdir()
    Path("set/a.png").write_bytes(numbered(0))
    write("set/metadata.parquet", {"file_name": ["a.png"], "label": [3]})
    assert open_source("set/metadata.parquet").classes == open_source("set").classes == ("3",)


def test_parquet_streams_and_a_missing_image_is_skipped(train):
    write("x.parquet", {"jpg": [*map(numbered, range(39)), None], "label": [0, 1] * 20})
    results = train("data.train=x.parquet", "data.val=false", "data.cache=false")
    assert (results["run"]["steps"], results["run"]["skipped_images"]) == (4, 1)


def test_a_cut_file_is_named():
    Path("x.parquet").write_bytes(Path(write("x.parquet", {"image": images(0)})).read_bytes()[:-20])
    with pytest.raises(UserError, match=r"x\.parquet is cut short"):
        open_source("x.parquet")


def test_one_numbered_class_in_a_column_named_labels_is_the_label():
    file = write("x.parquet", {"image": images(0), "labels": [1]}, {"labels": {"names": ["a", "b"]}})
    assert open_source(file).first[0].label == "b"
