from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from ssltk.data.records import Record
from ssltk.data.sources import open_source
from ssltk.inference.bursts import isolation
from ssltk.inference.card import Card
from ssltk.inference.features import FeatureTable, features_of
from ssltk.inference.groups import deal, groups
from ssltk.inference.model import Model
from ssltk.inference.neighbours import nearest, nearest_others


def test_copies_and_named_groups_are_joined_across_tables():
    def table(digests, names):
        records = [Record(str(row), b"", group=name) for row, name in enumerate(names)]
        return FeatureTable(records, torch.eye(9)[digests], np.array(digests), np.array(digests))

    found = groups(table([0, 1, 2, 3], ["a", None, "b", None]), table([1, 5, 2, 7], [None, "a", "c", "c"]))
    assert found.tolist() == [0, 1, 2, 3, 1, 0, 2, 2]


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 3)), min_size=1), st.integers(2, 6))
def test_a_group_has_one_fold_and_single_images_are_dealt_evenly(rows, count):
    members, labels = np.array(rows).T
    folds = deal(members, count, labels)
    assert all(len(set(folds[members == group])) == 1 for group in members)
    folds = deal(np.arange(len(rows)), count, labels)
    for part in [folds, *(folds[labels == label] for label in set(labels))]:
        assert np.ptp(np.bincount(part, minlength=count)) <= 1


def test_the_search_of_a_large_set_finds_what_an_exact_one_finds():
    random = torch.Generator().manual_seed(0)
    vectors = torch.randn(9000, 8, generator=random)
    found = nearest_others(vectors, 3)[1][:500]
    assert (found == nearest(vectors, vectors[:500], 4)[1][:, 1:]).float().mean() > 0.98


def table_of(images, labels=None):
    """With a model that sees only colours, and so is no help."""
    records = [Record(str(row), np.asarray(x), label=labels and labels[row]) for row, x in enumerate(images)]
    return features_of(Model(Card(torch.nn.BatchNorm2d(3)).build(8), device=torch.device("cpu")), records)


def scene(seed, side=48):
    coarse = np.random.default_rng(seed).integers(0, 255, (8, 8, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((side, side), Image.Resampling.BICUBIC)


def noisy(image, seed, noise=12):
    return (np.asarray(image) + np.random.default_rng(seed).normal(0, noise, (48, 48, 3))).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize(
    "alter",
    [
        lambda image: image.resize((20, 20)),
        lambda image: image.crop((5, 0, 48, 44)).point(lambda value: 0.7 * value),
        lambda image: ImageOps.mirror(image.crop((2, 3, 44, 45))),
        lambda image: image.rotate(90),
    ],
    ids=["shrunk", "shifted", "mirrored", "turned"],
)
def test_an_altered_copy_joins_its_original_and_nothing_else(alter):
    images = [scene(seed) for seed in range(60)]
    assert groups(table_of(images + [alter(x) for x in images[:10]])).tolist() == [*range(60), *range(10)]


def test_a_long_burst_is_one_group():
    images = [noisy(scene(0), seed) for seed in range(40)] + [scene(seed) for seed in range(1, 61)]
    assert groups(table_of(images)).tolist() == [0] * 40 + list(range(40, 100))


def test_a_class_that_is_all_one_burst_is_divided_with_a_note():
    images, notes = [noisy(scene(row % 3), row) for row in range(60)], []
    assert len(set(groups(table_of(images, ["a", "b", "c"] * 20), notes=notes))) == 60
    assert "a, b, c are so alike" in notes[0]


def test_the_frames_of_a_video_are_one_group_though_no_two_stand_out():
    frames = [noisy(scene(0, 96).crop((x, 20, x + 48, 68)), x, noise=40) for x in range(24)]
    images = frames + [scene(seed) for seed in range(1, 41)]
    vectors = torch.randn(64, 64)
    vectors[:24] = 0.25 * vectors[:24] + torch.randn(64)
    assert groups(replace(table_of(images), vectors=vectors)).tolist() == [0] * 24 + list(range(24, 64))


def test_a_chain_that_is_wider_than_its_distance_from_the_rest_is_no_burst():
    """Half a circle, in steps of six degrees, and images that are 45 degrees off it."""
    angles = torch.linspace(0, torch.pi, 30)
    arc = torch.nn.functional.pad(torch.stack([angles.cos(), angles.sin()], dim=1), (0, 90))
    others = torch.nn.functional.normalize(arc.repeat(3, 1) + torch.eye(92)[2:])
    steps = torch.stack([torch.arange(29), torch.arange(1, 30)], dim=1)
    assert isolation(torch.cat([arc, others]), steps).isinf().all()
    assert isolation(torch.cat([arc[:10], others]), steps[:9]).max() < 0.1


def test_plain_images_of_one_kind_are_not_chained():
    """Of the sample's trousers, hardly two are of one garment."""
    records = list(open_source("sample:fashion/train").records())
    chosen = [x for x in records if x.label == "trouser"][:500] + [x for x in records if x.label != "trouser"][:1000]
    pixels = torch.nn.Sequential(torch.nn.BatchNorm2d(3), torch.nn.AvgPool2d(2), torch.nn.Flatten())
    found = groups(features_of(Model(Card(pixels).build(16), device=torch.device("cpu")), chosen))
    assert np.bincount(found).max() < 10


@pytest.mark.parametrize(("members", "is_burst"), [(20, True), (50, False)])
def test_a_chain_of_most_of_the_images_is_no_burst(members, is_burst):
    vectors = torch.randn(60, 32)
    vectors[:members] = 0.1 * vectors[:members] + torch.randn(32)
    steps = torch.stack([torch.arange(members - 1), torch.arange(1, members)], dim=1)
    assert bool(isolation(torch.nn.functional.normalize(vectors), steps).max() < 0.1) == is_burst
