"""What Hugging Face's own `datasets` holds and writes."""

from pathlib import Path

import pytest
from collection import numbered

from ssltk import UserError
from ssltk.data.sources import open_source

pytestmark = pytest.mark.libraries
EXPECTED = [(numbered(0), "naevus"), (numbered(1), "melanoma"), (numbered(2), None)]


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return datasets


@pytest.fixture
def scans(datasets):
    features = datasets.Features(image=datasets.Image(), dx=datasets.ClassLabel(names=["melanoma", "naevus"]))
    images = [{"bytes": numbered(number), "path": None} for number in range(3)]
    return datasets.Dataset.from_dict({"image": images, "dx": [1, 0, -1]}, features)


def read(spec, **options):
    records = open_source(spec, **options).records()
    return [(x.content.read_bytes() if isinstance(x.content, Path) else x.content, x.label) for x in records]


def test_a_class_label_of_any_name_is_the_label_in_memory_in_a_stream_and_in_parquet(scans):
    scans.to_parquet("x.parquet")
    for spec in (scans, scans.with_format("torch"), scans.to_iterable_dataset(), "x.parquet"):
        assert read(spec) == EXPECTED


def test_a_dataset_dict_keeps_its_splits_apart(datasets, scans):
    both = datasets.DatasetDict(train=scans.select([0]), query=scans.select([1, 2]))
    assert (read(both), read(both, split=None)) == (EXPECTED[:1], EXPECTED[1:] + EXPECTED[:1])


def test_an_image_folder_is_read_by_its_paths_and_so_is_its_parquet(datasets):
    for content, label in EXPECTED[:2]:
        Path("set", label).mkdir(parents=True)
        Path("set", label, "1.png").write_bytes(content)
    loaded = datasets.load_dataset("imagefolder", data_dir="set", split="train")
    loaded.to_parquet("x.parquet")
    assert sorted(read(loaded)) == sorted(read("x.parquet")) == sorted(EXPECTED[:2])


def test_lists_of_classes_and_masks_are_read(datasets):
    tags = datasets.List(datasets.ClassLabel(names=["a", "b"]))
    features = datasets.Features(image=datasets.Image(), annotation=datasets.Image(), labels=tags)
    files = [[{"bytes": numbered(number), "path": None}] for number in range(2)]
    rows = datasets.Dataset.from_dict({"image": files[0], "annotation": files[1], "labels": [[1, 0]]}, features)
    rows.to_parquet("x.parquet")
    for spec in (rows, "x.parquet"):
        [record] = open_source(spec).records()
        assert (record.content, record.mask, record.labels) == (numbered(0), numbered(1), ("b", "a"))


def test_a_set_that_was_saved_to_disk_says_how_to_open_it(datasets, scans):
    scans.save_to_disk("set")
    with pytest.raises(UserError, match="load_from_disk"):
        read("set")
    assert read(datasets.load_from_disk("set")) == EXPECTED
