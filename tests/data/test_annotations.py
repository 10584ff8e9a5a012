"""Groups, values and masks, from each kind of source."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from collection import encoded, numbered, photo, write_tar
from PIL import Image

from ssltk import UserError
from ssltk.data.packer import pack
from ssltk.data.sources import open_source
from ssltk.recipe.settings import Data

NAMED = Data(columns={"group": "patient", "value": "age"})
ROWS = [{"patient": "MRN-4711", "age": 1.5}, {"patient": "MRN-4711", "age": None}, {"patient": "MRN-5", "age": 40}]
IMAGES = np.zeros((3, 4, 4, 3), np.uint8)
MASKS = np.arange(100, 103, dtype=np.uint8)[:, None, None] * np.ones((4, 4), np.uint8)


def lay_out(*names):
    """Each file holds its own name."""
    for name in names:
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).write_text(name)


def bytes_of(content):
    return content.read_bytes() if isinstance(content, Path) else content


def pairs(spec, **options):
    records = open_source(spec, **options).records()
    return {bytes_of(x.content).decode(): x.mask and bytes_of(x.mask).decode() for x in records}


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/a.jpg", "masks/a.png"),
        ("images/a.jpg", "ground_truth/a_mask.png"),
        ("a.jpg", "a_mask.png"),
        ("a.jpg", "masks/a.png"),
        ("images/val/a.jpg", "annotations/val/a.png"),
        ("train/a.jpg", "train_masks/a_mask.gif"),
        ("JPEGImages/a.jpg", "SegmentationClass/a.png"),
        ("train/a.png", "train_labels/a_L.png"),
        ("Original/a.png", "Ground Truth/a.png"),
        ("images/a.jpg", "annotations/trimaps/a.png"),
        ("test/crack/a.png", "ground_truth/crack/a_mask.png"),
    ],
)
def test_a_mask_is_found_and_is_no_image(image, mask):
    bare = image.replace("a.", "b.")
    lay_out(image, mask, bare)
    archives = [shutil.make_archive("set", kind, "set") for kind in ("zip", "tar", "gztar")]
    inner = [f"{top}/{Path(image).parent}" for top in ("set", "set.zip") if "/" in image]
    for spec in ("set", *archives, *inner):
        assert pairs(spec) == pairs(spec, layout="flat") == {image: mask, bare: None}


def test_mvtecs_masks_belong_to_its_test_split():
    lay_out("train/good/0.png", "test/good/0.png", "test/crack/0.png", "ground_truth/crack/0_mask.png")
    assert pairs("set#test") == {"test/crack/0.png": "ground_truth/crack/0_mask.png", "test/good/0.png": None}
    assert pairs("set/train") == {"train/good/0.png": None}
    assert len(pairs("set", layout="flat", split=None)) == 3


def test_a_class_named_mask_stays_a_class():
    lay_out("mask/1.png", "no_mask/1.png", "2.png")
    assert open_source("set").classes == ("mask", "no_mask")


def test_masks_of_no_image_and_rival_masks_are_counted():
    lay_out("images/a.png", "masks/a.png", "masks/a_mask_1.png", "masks/z.png")
    assert str(open_source("set")).endswith("left out for their type: 3 in masks")


def table():
    for index, mask in enumerate(MASKS):
        Path(f"{index}.png").write_bytes(numbered(index))
        Image.fromarray(mask).save(f"m{index}.png")
    lines = [f"{index}.png,m{index}.png,{row['patient']},{row['age'] or ''}" for index, row in enumerate(ROWS)]
    Path("metadata.csv").write_text("\n".join(["path,mask,patient,age", *lines]))
    return "metadata.csv"


def folder():
    return Path(table()).parent


def frame():
    return pytest.importorskip("pandas").read_csv(table()).set_axis([7, 2, 5])


def dicts():
    masks = [encoded(Image.fromarray(mask)) for mask in MASKS]
    return [row | {"image": numbered(0), "mask": mask} for row, mask in zip(ROWS, masks, strict=True)]


def parquet():
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(dicts()), "x.parquet")
    return "x.parquet"


def shard():
    members = {}
    for index, row in enumerate(dicts()):
        members |= {f"{index}.png": row.pop("image"), f"{index}.mask.png": row.pop("mask")}
        members[f"{index}.json"] = json.dumps(row).encode()
    return write_tar("x.tar", members)


def npz():
    np.savez("x.npz", images=IMAGES, masks=MASKS, patient=[row["patient"] for row in ROWS], age=[1.5, np.nan, 40])
    return "x.npz"


def arrays():
    return {"images": IMAGES, "masks": list(MASKS), "groups": ["a", "a", "b"], "values": [1.5, None, 40]}


@pytest.mark.parametrize("make", [table, folder, frame, dicts, parquet, shard, npz, arrays])
def test_each_kind_of_source_has_groups_values_and_masks_and_pack_keeps_them(make):
    def fill_of(mask):
        return (mask if isinstance(mask, np.ndarray) else np.array(Image.open(io.BytesIO(bytes_of(mask))))).max()

    source = open_source(spec := make(), data=NAMED)
    pack(spec, Path("packed"), data=NAMED)
    for each in (source, open_source("packed", data=NAMED)):
        records = sorted(each.records(), key=lambda record: fill_of(record.mask))
        assert [(fill_of(x.mask), x.value) for x in records] == [(100, 1.5), (101, None), (102, 40)]
        assert records[0].group == records[1].group != records[2].group
        assert str(each.count()) == "3 images, 2 with a value, 3 with a mask"
    written = b"".join(file.read_bytes() for file in Path("packed").iterdir())
    assert not any(secret.encode() in written for secret in ("MRN", source.first[0].group))
    hidden = source.without_labels(lambda record: record.value == 40)
    assert [x.is_annotated for x in hidden.records()] == [True, True, False]


def test_a_mask_shrinks_with_its_image_and_keeps_its_values():
    photo(64, 48).save("a.png")
    Image.fromarray(np.repeat(np.uint8([[0, 7]]), 32, 1).repeat(48, 0)).save("a_mask.png")
    pack(".", Path("packed"), max_side=16)
    mask = np.array(Image.open(io.BytesIO(open_source("packed").first[0].mask)))
    assert mask.tolist() == [[0] * 8 + [7] * 8] * 12


def test_a_pair_of_images_and_masks_and_a_dataset_of_pairs_have_masks():
    for spec in ((IMAGES, MASKS), (list(IMAGES), list(MASKS)), list(zip(IMAGES, MASKS, strict=True))):
        assert [record.mask.max() for record in open_source(spec).records()] == [100, 101, 102]


def test_a_sample_prefers_the_images_with_masks():
    source = open_source({"images": np.zeros((50, 4, 4, 3), np.uint8), "masks": [None] * 47 + list(MASKS)})
    assert sum(record.mask is not None for record in source.sample(5)) == 3


def test_a_group_that_a_shard_lacks_is_refused():
    with pytest.raises(UserError, match="has no 'patinet'"):
        open_source(shard(), data=Data(columns={"group": "patinet"}))


def test_measurements_are_no_classes_and_grades_are():
    images, sizes = np.zeros((12, 4, 4, 3), np.uint8), np.arange(12) * 0.37
    source = open_source((images, sizes))
    assert (source.classes, [record.value for record in source.records()]) == ((), sizes.tolist())
    assert open_source((images, [0.5, 1.5, 2.5] * 4)).classes == ("0.5", "1.5", "2.5")
    assert len(open_source((images, sizes), data=Data(spelling="exact")).classes) == 12
    with pytest.raises(UserError, match=r"holds measurements.*`value`"):
        open_source([{"image": images[0], "size": size} for size in sizes], data=Data(columns={"label": "size"}))


@pytest.mark.parametrize("cell", ["1,234", "tall", "inf"])
def test_a_value_that_is_no_plain_number_is_named(cell):
    Path("a.png").touch()
    Path("t.csv").write_text(f"path;age\na.png;{cell}")
    with pytest.raises(UserError, match=f"line 2.*{cell}"):
        open_source("t.csv", data=Data(columns={"value": "age"}))


def test_pandas_is_read_by_position():
    rows = frame().assign(label=["x", None, "z"]).iloc[::-1]
    for spec in (rows, (rows.path, rows.label), {"images": rows.path, "labels": rows[["label"]]}):
        found = [(record.content.name, record.label) for record in open_source(spec).records()]
        assert found == [("2.png", "z"), ("1.png", None), ("0.png", "x")]
    assert open_source(["m0.png", rows]).count().images == 4
