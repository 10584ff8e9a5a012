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


def test_a_flag_for_each_class_is_told_from_the_numbers_of_classes():
    for lists, wanted in (([[0, 1], [1, 1]], [("1",), ("0", "1")]), ([[0, 1], [1]], [("0", "1"), ("1",)])):
        rows = [{"image": image, "labels": labels} for image, labels in zip(images(0, 1), lists, strict=True)]
        for spec in (write("x.parquet", {"image": images(0, 1), "labels": lists}), rows):
            assert [record.labels for record in open_source(spec).records()] == wanted
    with pytest.raises(UserError, match="a list of fractions"):
        open_source(write("x.parquet", {"image": images(0), "labels": [[0.2, 0.8]]}))


def test_a_list_of_images_in_each_row_is_named():
    with pytest.raises(UserError, match="the column pages holds a list of images"):
        open_source(write("x.parquet", {"pages": [images(0, 1)]}))


def lay_out(*names):
    for number, name in enumerate(names):
        write(f"set/{name}.parquet", {"image": images(number)})


def numbers(spec, split="train"):
    return sorted(int(record.path.removesuffix(".png")) for record in open_source(spec, split=split).records())


def test_a_split_may_have_any_name():
    lay_out(*(f"data/{name}-00000-of-00001" for name in ("train", "query", "gallery")))
    assert (numbers("set"), numbers("set#query"), numbers("set", None)) == ([0], [1], [0, 1, 2])
    Path("set/data/train-00000-of-00001.parquet").unlink()
    with pytest.raises(UserError, match="has the splits gallery, query"):
        numbers("set")


def test_a_folder_for_each_split_may_have_any_name():
    lay_out("default/train/0000", "default/query/0000")
    assert (numbers("set#train"), numbers("set#query")) == ([0], [1])
    with pytest.raises(UserError, match=r"whether default/query/0000\.parquet in set is to be trained on"):
        numbers("set")


CARD = """---
configs:
- config_name: small
  data_files:
  - {split: train, path: "a/*.parquet"}
  - {split: unseen, path: [b.parquet]}
- config_name: large
  data_dir: c
  DEFAULT
---
"""


def test_the_card_gives_the_configurations_and_their_splits():
    lay_out("a/0", "a/test", "b", "c/train-0", "c/test-0")
    Path("set/README.md").write_text(CARD.replace("DEFAULT", ""))
    assert [numbers(f"set#{names}") for names in ("small", "small,unseen", "large,test")] == [[0, 1], [2], [4]]
    with pytest.raises(UserError, match=r"has the configurations small, large\. Name one, as in 'set#small'"):
        numbers("set")
    Path("set/README.md").write_text(CARD.replace("DEFAULT", "default: true"))
    assert numbers("set") == [3]
