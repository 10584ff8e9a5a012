"""Whatever the copies and labels, no image is on both sides of a fold."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ssltk.data.records import Record
from ssltk.evaluation.splits import Splits
from ssltk.inference import domains

IMAGES = st.lists(st.tuples(st.integers(0, 30), st.sampled_from(["a", "b", "c", None])), max_size=40)


def splits_of(train, val=(), trained=()):
    """Each image is its content, as a number, and its label."""
    digests = np.array([content for content, _ in [*train, *val]], np.int64)
    records = [Record(str(row), b"", label=label) for row, (_, label) in enumerate([*train, *val])]
    return Splits(records, digests, np.isin(digests, list(trained)), len(train)), digests


def labelled(numbers, classes=3):
    return [(number, f"c{number % classes}") for number in numbers]


def sizes(splits):
    return [(len(fold.train), len(fold.val)) for fold in splits.folds("labels")]


@given(IMAGES.filter(len), IMAGES, st.sets(st.integers(0, 30)), st.sampled_from(["labels", None]))
def test_no_image_is_on_both_sides_scored_twice_or_scored_after_its_label_was_trained_on(train, val, trained, needs):
    splits, digests = splits_of(train, val, trained)
    folds = splits.folds(needs)
    for fold in folds:
        assert not set(digests[fold.train.numpy()]) & set(digests[fold.val.numpy()])
    scored = [digests[row] for fold in folds for row in fold.val.tolist()]
    assert len(scored) == len(set(scored)) and not set(scored) & trained


def test_few_labels_are_all_scored_in_stratified_folds():
    splits, _ = splits_of(labelled(range(30)) + [(number, None) for number in range(100, 700)])
    assert [splits.images.labels[fold.val].bincount().tolist() for fold in splits.folds("labels")] == [[2, 2, 2]] * 5


def test_twelve_labels_in_eight_classes_are_scored():
    assert sum(val for _, val in sizes(splits_of(labelled(range(12), classes=8))[0])) == 12


def test_a_tenth_of_a_large_set_is_held_out():
    assert sizes(splits_of(labelled(range(20_000)))[0]) == [(18_000, 2000)]


@pytest.mark.parametrize(
    ("train", "val", "expected", "note"),
    [
        (
            range(300),
            range(290, 390),
            [(300, 90)],
            "10 images are in both the training set and val, and are not scored",
        ),
        (range(300), range(90), [(210, 90)], "90 images are in both"),
        (range(100), range(100), [(80, 20)] * 5, "val is divided and scored by itself"),
    ],
    ids=["a few", "val inside train", "all"],
)
def test_an_overlap_is_counted_and_costs_as_few_scored_images_as_it_can(train, val, expected, note):
    splits, _ = splits_of(labelled(train), labelled(val))
    assert sizes(splits) == expected
    assert note in splits.notes[0]


def test_the_set_that_has_labels_is_divided_when_the_other_has_none():
    bare = [(number, None) for number in range(100)]
    assert sizes(splits_of(bare, labelled(range(50)))[0]) == [(40, 10)] * 5
    assert sizes(splits_of(labelled(range(200, 250)), bare)[0]) == [(40, 10)] * 5


def test_the_hand_worked_alignment_uses_a_known_mean_and_finds_a_new_one():
    vectors = torch.tensor([[2.0, 0], *[[3, 0], [0, 4]] * 3])
    found = domains.aligned(vectors, ["old"] + ["new"] * 6, {"old": [0.25, 0.5]})
    torch.testing.assert_close(found, torch.tensor([[0.75, -0.5], *[[0.5, -0.5], [-0.5, 0.5]] * 3]))


def test_a_lone_image_takes_the_nearest_mean_and_gets_a_notice():
    means = {"left": [0.9, 0.0], "up": [0.0, 0.9]}
    torch.testing.assert_close(domains.aligned(torch.tensor([[0.0, 5]]), ["new"], means), torch.tensor([[0, 0.1]]))
    notes = domains.notes_on_means(["left", "new"] + ["large"] * 30, means)
    assert len(notes) == 1 and "'new' has too few images (1)" in notes[0]
