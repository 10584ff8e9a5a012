"""Which images must stay on one side of every split, and dealing them into folds."""

from collections.abc import Sequence

import numpy as np
import torch

from ssltk.data.records import Record
from ssltk.inference.duplicates import SURE_CUT, Links, near_duplicates
from ssltk.inference.features import FeatureTable
from ssltk.inference.neighbours import connected, originals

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
    if not sum(map(len, tables)):
        return np.zeros(0, np.int64)
    return grouped(tables, near_duplicates(tables, *also, device=device), labels, notes)


def grouped(
    tables: Sequence[FeatureTable], links: Links, labels: np.ndarray | None = None, notes: list[str] | None = None
) -> np.ndarray:
    """`groups`, for a caller who has the near-duplicates."""
    records = [record for table in tables for record in table.records]
    rows = np.arange(len(records))
    firsts: dict[str, int] = {}
    named = [firsts.setdefault(x.group, row) if x.group is not None else row for row, x in enumerate(records)]
    certain = np.concatenate([np.stack([rows, other], axis=1) for other in (originals(*tables), named)])
    kept = outside_tight_classes(links, certain, records, labels, notes)
    return connected(len(rows), np.concatenate([certain, links.pairs[kept]]))


def outside_tight_classes(
    links: Links, certain: np.ndarray, records: Sequence[Record], labels: np.ndarray | None, notes: list[str] | None
) -> np.ndarray:
    """A mask of the links to keep. Where they and the `certain` pairs would fuse a class, only the surest stay."""
    labels = _indices([record.label for record in records]) if labels is None else np.asarray(labels)
    _, firsts, classes = np.unique(labels, return_index=True, return_inverse=True)

    def divisible(kept: np.ndarray) -> np.ndarray:
        return _is_divisible(connected(len(records), np.concatenate([certain, links.pairs[kept]])), classes)

    every = np.ones(len(links.pairs), bool)
    tight = divisible(~every) & ~divisible(every)
    kept = (links.strict_ratios < SURE_CUT) | ~tight[classes[links.pairs]].any(1)
    if notes is not None and (parted := firsts[tight & divisible(kept)]).size:
        names = [name for row in parted if (name := records[row].label)]
        which = f" of {', '.join(names[:5])}{', ...' * (len(names) > 5)}" if names else ""
        notes.append(
            f"the images{which} are so alike that only the nearest count as near-duplicates. If many are shots of one "
            "thing, the scores are too high: name data.columns.group"
        )
    return kept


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


def _is_divisible(groups: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """For each class, whether it has a few groups, of which none holds most of it."""
    cells, sizes = np.unique(classes * len(groups) + groups, return_counts=True)
    owners, largest = cells // len(groups), np.zeros(classes.max() + 1, np.int64)
    np.maximum.at(largest, owners, sizes)
    return (np.bincount(owners) >= FEWEST_GROUPS) & (3 * largest <= 2 * np.bincount(classes))


def _indices(names: Sequence[str | None]) -> np.ndarray:
    known: dict[str, int] = {}
    return np.array([-1 if name is None else known.setdefault(name, len(known)) for name in names])
