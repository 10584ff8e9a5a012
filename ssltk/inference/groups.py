"""Which images must stay on one side of every split, and dealing them into folds."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ssltk.inference.duplicates import near_duplicates
from ssltk.inference.features import FeatureTable
from ssltk.inference.neighbours import originals

CUTS = (0.5, 0.35, 0.2, 0.1, 0.0)
"""Of a pair's ratio. The first is wider than an audit's: grouping too much only makes a score a little low."""
FEWEST_GROUPS = 3


def groups(
    *tables: FeatureTable,
    labels: np.ndarray | None = None,
    notes: list[str] | None = None,
    also: Sequence[Sequence[FeatureTable]] = (),
    device: torch.device | None = None,
) -> np.ndarray:
    """For each row of the tables in turn, the first row of its group: copies, near-duplicates and one `Record.group`.

    A tight class is no burst, so one that would hardly be divided is grouped more strictly, with a sentence in `notes`.
    `labels` give each row's class as an index or -1, and are by default the records'. `also` holds other models'
    tables of the same images, whose near-duplicates count too.
    """
    records = [record for table in tables for record in table.records]
    if not records:
        return np.zeros(0, np.int64)
    rows = np.arange(len(records))
    firsts: dict[str, int] = {}
    named = [firsts.setdefault(x.group, row) if x.group is not None else row for row, x in enumerate(records)]
    certain = np.concatenate([np.stack([rows, other], axis=1) for other in (originals(*tables), named)])
    labels = _indices([record.label for record in records]) if labels is None else np.asarray(labels)
    classes = np.unique(labels, return_inverse=True)[1]
    pairs, ratios = near_duplicates(tables, *also, cut=CUTS[0], device=device)

    divisible = _is_divisible(connected(len(rows), certain), classes)
    strictness = np.zeros(len(divisible), np.int64)
    while True:
        linked = ratios < np.array(CUTS)[strictness[classes[pairs]].max(1)]
        found = connected(len(rows), np.concatenate([certain, pairs[linked]]))
        tight = divisible & ~_is_divisible(found, classes) & (strictness < len(CUTS) - 1)
        if not tight.any():
            break
        strictness += tight
    if notes is not None and strictness.any():
        names = [records[row].label for row in np.unique(classes, return_index=True)[1][strictness > 0]]
        listed = ", ".join(name for name in names[:5] if name) + (", ..." if len(names) > 5 else "")
        notes.append(
            f"the images{f' of {listed}' if listed else ''} are so alike that only the nearest count as "
            "near-duplicates. If many are shots of one thing, scores are too high: name data.columns.group"
        )
    return found


def deal(groups: np.ndarray, folds: int, *strata: np.ndarray) -> np.ndarray:
    """Each row's fold, which its whole group shares. The folds are as even as can be in each stratum, and overall.

    `strata` give each row a number, such as its class, and then perhaps its domain. A group counts for its first row's.
    """
    _, firsts, members, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    keys = [np.asarray(stratum)[firsts] for stratum in strata] or [np.zeros(len(firsts))]
    shuffled = np.random.default_rng(0).permutation(len(firsts))
    chosen, overall, within, current = [0] * len(firsts), [0] * folds, [0] * folds, None
    for group in np.lexsort([shuffled, *keys[:0:-1], -sizes, keys[0]]).tolist():
        if keys[0][group] != current:
            within, current = [0] * folds, keys[0][group]
        chosen[group] = fold = min(range(folds), key=lambda fold: (within[fold], overall[fold]))
        within[fold] += int(sizes[group])
        overall[fold] += int(sizes[group])
    return np.array(chosen, np.int64)[members]


def connected(count: int, pairs: np.ndarray) -> np.ndarray:
    """For each of `count` rows, the first row that a chain of `pairs` [pairs, 2] joins it to."""
    graph = coo_array((np.ones(len(pairs), bool), (pairs[:, 0], pairs[:, 1])), shape=(count, count))
    components = connected_components(graph, directed=False)[1]
    return np.unique(components, return_index=True)[1][components]


def _is_divisible(groups: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """For each class, whether it has a few groups, of which none holds most of it."""
    cells, sizes = np.unique(classes * len(groups) + groups, return_counts=True)
    owners, largest = cells // len(groups), np.zeros(classes.max() + 1, np.int64)
    np.maximum.at(largest, owners, sizes)
    return (np.bincount(owners) >= FEWEST_GROUPS) & (3 * largest <= 2 * np.bincount(classes))


def _indices(names: Sequence[str | None]) -> np.ndarray:
    known: dict[str, int] = {}
    return np.array([-1 if name is None else known.setdefault(name, len(known)) for name in names])
