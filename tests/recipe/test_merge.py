import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ssltk.recipe.merge import leaves, merge
from ssltk.recipe.reader import parse_overrides

KEYS = st.sampled_from("abc")
VALUES = st.integers(0, 9) | st.lists(st.integers(0, 9), max_size=2)
TABLES = st.dictionaries(
    KEYS, st.recursive(VALUES, lambda inner: st.dictionaries(KEYS, inner, min_size=1), max_leaves=6)
)


@pytest.mark.parametrize(
    ("inherited", "overrides", "expected"),
    [
        ({"head": {"a": 1, "b": 2}}, ["head.b=3"], {"head": {"a": 1, "b": 3}}),
        ({"constraints": {"r2s": {"a": 1}, "r3s": {}}}, ["constraints.r2s=false"], {"constraints": {"r3s": {}}}),
        ({"head": {"name": "byol", "a": 1}}, ["head.b=2", "head.name=moco"], {"head": {"name": "moco", "b": 2}}),
        ({"head": {"name": "byol", "a": 1}}, ["head.name=byol"], {"head": {"name": "byol", "a": 1}}),
        ({"encoder": {"model": "m"}}, ["encoder.name=timm"], {"encoder": {"name": "timm", "model": "m"}}),
        ({"constraints": {"r2s": {"a": 1}}}, ["constraints.r2s.name=r3s"], {"constraints": {"r2s": {"name": "r3s"}}}),
        ({"train": {"steps": 5, "seed": 1}}, ["train.epochs=2"], {"train": {"epochs": 2, "seed": 1}}),
        ({"encoder": {"model": "m", "args": {"a": 1}}}, ["encoder.model=n"], {"encoder": {"model": "n"}}),
        ({"encoder": {"model": "m", "args": {}}}, ["encoder.model=m"], {"encoder": {"model": "m", "args": {}}}),
        ({"train": {"epochs": 5}}, ["train.steps=2"], {"train": {"steps": 2}}),
        ({"data": {"train": "a", "val": "b", "layout": "flat"}}, ["data.train=c"], {"data": {"train": "c"}}),
        ({"data": {"train": "a", "val": "b"}}, ["data.val=d", "data.train=c"], {"data": {"train": "c", "val": "d"}}),
        ({"views": {"rotated": True}}, ["views.rotated=false"], {"views": {"rotated": False}}),
        ({}, ["data.train=2024", "output=1.0"], {"data": {"train": "2024"}, "output": "1.0"}),
        ({}, ["data.train={a,b}-{0..3}.tar"], {"data": {"train": "{a,b}-{0..3}.tar"}}),
        ({}, ['data.train={a = "x"}', "data.train.b=y"], {"data": {"train": {"a": "x", "b": "y"}}}),
    ],
)
def test_the_merge_rule(inherited, overrides, expected):
    assert merge(inherited, parse_overrides(overrides)) == expected


@given(TABLES, TABLES)
def test_every_change_wins_and_neither_input_is_changed(inherited, changes):
    before = copy.deepcopy((inherited, changes))
    merged = dict(leaves(merge(inherited, changes)))
    assert all(merged[key] == value for key, value in leaves(changes))
    assert (inherited, changes) == before


@given(TABLES, TABLES)
def test_what_no_change_touches_is_inherited(inherited, changes):
    merged, changed = dict(leaves(merge(inherited, changes))), [f"{key}." for key, _ in leaves(changes)]
    for key, value in leaves(inherited):
        if not any(other.startswith(f"{key}.") or f"{key}.".startswith(other) for other in changed):
            assert merged[key] == value


@given(TABLES, TABLES)
def test_overrides_in_any_order_equal_an_extending_file(inherited, changes):
    overrides = [f"{key}={value}" for key, value in leaves(changes)]
    assert merge(inherited, parse_overrides(overrides[::-1])) == merge(inherited, changes)


@given(TABLES, TABLES)
def test_merging_twice_is_merging_once(inherited, changes):
    assert merge(merge(inherited, changes), changes) == merge(inherited, changes)
