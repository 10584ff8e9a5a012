import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from ssltk.data.records import Record
from ssltk.inference.features import FeatureTable
from ssltk.inference.groups import deal, groups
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
