from pathlib import Path

import numpy as np
import pytest
import torch
from collection import Trap, numbered
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder

from ssltk import UserError
from ssltk.data.sources import open_source
from ssltk.recipe.settings import Data

IMAGES = np.random.default_rng(0).integers(0, 4000, (3, 8, 8, 13), dtype=np.uint16)
BANDS_FIRST = IMAGES.transpose(0, 3, 1, 2)
LABELS = np.array([2, 0, 1])


def assert_reads(spec, labels=("2", "0", "1"), **options):
    records = list(open_source(spec, **options).records())
    assert tuple(record.label for record in records) == labels
    np.testing.assert_array_equal(np.stack([record.content for record in records]), IMAGES, strict=True)


class Stream(IterableDataset):
    def __iter__(self):
        return ({"image": image, "label": label} for image, label in zip(IMAGES, LABELS, strict=True))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("images", [IMAGES, BANDS_FIRST.copy(), np.asfortranarray(IMAGES), IMAGES.astype(">u2")])
def test_an_npz_gives_its_values_unchanged(save, images):
    save("set.npz", images=images, labels=LABELS[:, None])
    assert_reads("set.npz")


@pytest.mark.parametrize(("x", "y"), [("x_{}", "y_{}"), ("{}_images", "{}_labels")])
def test_arrays_named_by_split_stay_apart(x, y):
    arrays = {x.format("train"): IMAGES[:1], y.format("train"): [7], x.format("test"): IMAGES, y.format("test"): LABELS}
    np.savez("set.npz", **arrays)
    assert open_source("set.npz").classes == ("7",)
    assert_reads("set.npz", split="val")
    assert len({record.key for record in open_source("set.npz", split=None).records()}) == 4
    for name, values in arrays.items():
        np.save(name, values)
    assert_reads(f"{x.format('test')}.npy")


def test_arrays_without_telling_names_can_be_named():
    np.savez("set.npz", scans=IMAGES, copies=IMAGES, grades=np.eye(3)[LABELS])
    with pytest.raises(UserError, match=r"which array.*scans \[3, 8, 8, 13\]"):
        open_source("set.npz")
    assert_reads("set.npz", data=Data(columns={"path": "scans", "label": "grades"}))


def test_a_folder_may_hold_one_array_for_each_image():
    for label, image in zip("abc", BANDS_FIRST, strict=True):
        Path("set", label).mkdir(parents=True)
        np.save(f"set/{label}/tile.npy", image)
    assert_reads("set", ("a", "b", "c"))


def test_nothing_is_unpickled():
    np.savez("set.npz", images=IMAGES, labels=np.array([Trap()] * 3))
    with pytest.raises(UserError, match="pickled objects"):
        open_source("set.npz")
    assert not Path("owned").exists()


def test_a_cut_array_is_named():
    np.save("x.npy", IMAGES)
    Path("x.npy").write_bytes(Path("x.npy").read_bytes()[:-1])
    with pytest.raises(UserError, match=r"x\.npy.*cut short"):
        list(open_source("x.npy").records())


@pytest.mark.parametrize(
    "spec",
    [
        (IMAGES, LABELS),
        (BANDS_FIRST, [2, 0, 1]),
        {"images": torch.from_numpy(IMAGES), "labels": torch.tensor(LABELS)},
        (list(IMAGES), LABELS),
        list(zip(IMAGES, LABELS, strict=True)),
        TensorDataset(torch.from_numpy(BANDS_FIRST), torch.tensor(LABELS)),
        Stream(),
    ],
    ids=range(7),
)
def test_objects_in_python_give_their_images_and_labels(spec):
    assert_reads(spec)


def test_a_dict_of_arrays_is_a_table_of_domains():
    source = open_source({"day": (IMAGES, LABELS), "night": IMAGES[:2]})
    assert source.count().domains == {"day": 3, "night": 2}
    assert [record.key for record in source.records()] == ["day/0", "day/1", "day/2", "night/0", "night/1"]


def test_torchvisions_class_numbers_become_their_names():
    for index, name in enumerate(("cat", "dog")):
        Path(name).mkdir()
        Path(name, "1.png").write_bytes(numbered(index))
    [record] = open_source(Subset(ImageFolder("."), [1])).records()
    assert (record.label, record.content[0, 0].tolist()) == ("dog", [0, 1, 0])


def test_a_hugging_face_dataset_gives_its_files_and_its_class_names():
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(img=datasets.Image(), label=datasets.ClassLabel(names=["cat", "dog"]))
    rows = {"img": [{"bytes": numbered(n), "path": None} for n in range(2)], "label": [1, -1]}
    dataset = datasets.Dataset.from_dict(rows, features)
    both = datasets.DatasetDict(train=dataset, test=dataset.select([0]))
    for spec in (dataset, dataset.with_format("torch"), dataset.to_iterable_dataset(), both):
        found = [(record.content, record.label) for record in open_source(spec).records()]
        assert found == [(numbered(0), "dog"), (numbered(1), None)]


def test_an_arrays_fingerprint_follows_its_values():
    changed = IMAGES.copy()
    assert open_source(changed).fingerprint() == open_source(IMAGES).fingerprint()
    changed[1, 2, 3, 4] += 1
    assert open_source(changed).fingerprint() != open_source(IMAGES).fingerprint()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (np.zeros((5, 784)), r"shape \[5, 784\]"),
        (np.zeros((32, 32, 3)), "Images need"),
        ((IMAGES, [1, 2]), "3 images and 2 labels"),
        (DataLoader(IMAGES), "its `.dataset`"),
        (iter(IMAGES), "cannot read images from"),
        ([(Image.new("L", (4, 4)), {"boxes": []})], "a dict as its label"),
        (TensorDataset(torch.zeros(2, 5)), r"item 0 .* shape \[5\]"),
        ([], "found no images"),
    ],
    ids=range(8),
)
def test_what_holds_no_images_is_refused_with_the_cause(spec, message):
    with pytest.raises(UserError, match=message):
        open_source(spec)


def test_two_unnamed_arrays_are_images_and_labels():
    np.savez("set.npz", IMAGES, LABELS)
    assert_reads("set.npz")
