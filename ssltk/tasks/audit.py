"""What is amiss in a collection: duplicates, leaks between its splits, outliers and doubtful labels."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch

from ssltk.data.records import in_order
from ssltk.inference.duplicates import SURE_CUT, near_duplicates
from ssltk.inference.features import FeatureTable
from ssltk.inference.groups import grouped, outside_tight_classes
from ssltk.inference.neighbours import connected, nearest_others, originals
from ssltk.tasks.classifier import fit_calibrated

NEIGHBOURS, FEWEST_FOR_OUTLIERS = 20, 12
ODD_DEVIATIONS, ODD_TIMES = 2.5, 1.2
MAD_TO_DEVIATION = 1.4826


class Problem(NamedTuple):
    row: int
    kind: Literal["duplicate", "leak", "outlier", "label"]
    score: float
    """The higher, the surer: a pair's likeness, an outlier's deviations, or the chance that a label is wrong."""
    other: int
    """The row of the image to set beside it: its twin, its nearest, or one of the class that it seems to be."""


class Findings(NamedTuple):
    groups: list[list[int]]
    """Of duplicates, the largest first. The first row of each is the one to keep."""
    problems: list[Problem]
    notes: list[str]


def audit(
    table: FeatureTable, splits: Sequence[int], unseen: np.ndarray, device: torch.device | None = None
) -> Findings:
    """`splits` number each row's split, the training set's lowest. The encoder never learned the `unseen` labels."""
    notes: list[str] = []
    links, rows = near_duplicates([table], device=device), np.arange(len(table))
    copies = np.stack([rows, originals(table)], axis=1)
    sure = links.where(links.ratios < SURE_CUT)
    sure = sure.where(outside_tight_classes(sure, copies, table.records, None, notes))
    pairs = np.concatenate([copies, sure.pairs])
    likenesses = np.concatenate([np.ones(len(rows)), 1 - sure.ratios])
    firsts = connected(len(rows), pairs)

    members: dict[int, list[int]] = {}
    for row in sorted(rows[np.bincount(firsts)[firsts] > 1].tolist(), key=splits.__getitem__):
        members.setdefault(firsts[row], []).append(row)
    groups = sorted(members.values(), key=len, reverse=True)
    problems = [
        *_duplicates(groups, pairs, likenesses, splits),
        *_outliers(table, np.unique(firsts), device),
        *_doubtful_labels(table, grouped([table], links), unseen),
    ]
    order = "leak", "duplicate", "label", "outlier"
    return Findings(groups, sorted(problems, key=lambda x: (order.index(x.kind), -x.score)), notes)


def _duplicates(
    groups: list[list[int]], pairs: np.ndarray, likenesses: np.ndarray, splits: Sequence[int]
) -> Iterator[Problem]:
    """Each but the first of a group, beside its likest. For a leak, that is one of an earlier split."""
    twins: dict[int, list[tuple[float, int]]] = {}
    distinct = pairs[:, 0] != pairs[:, 1]
    for (one, other), likeness in zip(pairs[distinct].tolist(), likenesses[distinct].tolist(), strict=True):
        twins.setdefault(one, []).append((likeness, other))
        twins.setdefault(other, []).append((likeness, one))
    for first, *rest in groups:
        weakest = min(likeness for row in rest for likeness, _ in twins[row])
        for row in rest:
            is_leak = splits[row] != splits[first]
            earlier = [
                (x, twin)
                for x, twin in twins[row]
                if (splits[twin] < splits[row] if is_leak else splits[twin] == splits[row] and twin < row)
            ]
            yield Problem(row, "leak" if is_leak else "duplicate", *max(earlier, default=(weakest, first)))


def _outliers(table: FeatureTable, rows: np.ndarray, device: torch.device | None) -> Iterator[Problem]:
    """By the distance to the further of its neighbours, so that a few strays of one kind do not hide each other."""
    if len(rows) < FEWEST_FOR_OUTLIERS:
        return
    vectors = table.vectors if len(rows) == len(table) else table.vectors[rows]
    cosines, others = nearest_others(vectors, min(NEIGHBOURS, len(rows) // 6), device)
    distances = 1 - cosines[:, cosines.shape[1] // 2 :].mean(1)
    usual = distances.median()
    deviations = (distances - usual) / (MAD_TO_DEVIATION * (distances - usual).abs().median()).clamp(min=1e-6)
    for place in ((deviations > ODD_DEVIATIONS) & (distances > ODD_TIMES * usual)).nonzero()[:, 0].tolist():
        yield Problem(int(rows[place]), "outlier", float(deviations[place]), int(rows[others[place, 0]]))


def _doubtful_labels(table: FeatureTable, groups: np.ndarray, unseen: np.ndarray) -> Iterator[Problem]:
    """Those that `predict` would doubt, by a classifier that saw nothing of the image's group."""
    rows = [row for row, record in enumerate(table.records) if len(record.classes) == 1]
    names = [table.records[row].classes[0] for row in rows]
    if len(set(names)) < 2 or any(len(record.classes) > 1 for record in table.records):
        return
    indices = {name: index for index, name in enumerate(in_order(set(names)))}
    labels, vectors = torch.tensor([indices[name] for name in names]), table.vectors[rows]
    fitted = fit_calibrated(vectors, labels, len(indices), None, *(torch.from_numpy(x[rows]) for x in (groups, unseen)))
    surest = (fitted.confidences * (fitted.guesses == labels)).argsort().tolist()
    examples = {int(labels[place]): rows[place] for place in surest}
    for place in fitted.doubted:
        yield Problem(rows[place], "label", float(fitted.wrong[place]), examples[int(fitted.guesses[place])])
