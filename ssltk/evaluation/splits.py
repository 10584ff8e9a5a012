"""Divide the images into those that an evaluator fits on and those that it scores, with no group on both sides."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ssltk.contracts.evaluator import Features
from ssltk.data.canvas import indices
from ssltk.data.records import Counts, Record, in_order
from ssltk.inference.features import FeatureTable
from ssltk.inference.groups import deal, groups
from ssltk.inference.neighbours import among, originals

FOLDS, MOST_TO_CROSS_VALIDATE = 5, 5000
BY_CLASS = ("labels", "label_sets", "masks")


class Fold(NamedTuple):
    """Rows of the fitting set's images followed by `val`'s. Each of the two lies within one set."""

    train: Tensor
    val: Tensor


class Splits:
    """Copies share their `firsts`, an encoder knows the labels of the `trained`, and `val` begins at `boundary`.

    Images that must stay on one side share their `groups`, which are by default the copies.
    """

    def __init__(
        self,
        records: Sequence[Record],
        firsts: np.ndarray,
        trained: np.ndarray,
        boundary: int,
        groups: np.ndarray | None = None,
    ) -> None:
        self.groups = firsts if groups is None else groups
        counts = Counts.of(records)
        classes = in_order(counts.classes.keys() | {name for record in records for name in record.difficult})
        several = any(record.labels is not None for record in records)
        self.images = describe(records, classes, in_order(counts.domains), several)
        self.images = replace(self.images, groups=torch.from_numpy(self.groups))
        self.boundary, self.in_val = boundary, torch.arange(len(records)) >= boundary
        self.keys = [record.key for record in records]
        self.labelled = self.having("label_sets" if several else "labels")
        self.tiled = torch.zeros(len(records), dtype=torch.bool)
        self.trained = torch.from_numpy(np.isin(self.groups, self.groups[trained]))
        self.notes: list[str] = []
        self.kept = self._first_of_each(firsts)
        self._part_the_sets(firsts, "are in both the training set and val")
        self.offered = self.kept & torch.from_numpy(~trained)
        """The images that could be scored but for their groups, which depend on the encoders."""
        self._part_the_sets(self.groups, "of val have a near-duplicate or their group in the training set")
        if count := int((self.kept & self.in_val & self.labelled & self.trained).sum()):
            self.notes.append(f"{count:,} images of val are left out: an encoder here trained on their labels")

    @classmethod
    def of(
        cls,
        sets: Sequence[FeatureTable],
        trained_labels: np.ndarray,
        also: Sequence[Sequence[FeatureTable]] = (),
        device: torch.device | None = None,
    ) -> "Splits":
        """`sets` are the fitting set's table and perhaps `val`'s, and `also` other encoders' tables of them.

        `trained_labels` are digests.
        """
        records = [record for table in sets for record in table.records]
        notes: list[str] = []
        found = groups(*sets, notes=notes, also=also, device=device)
        splits = cls(records, originals(*sets), among(trained_labels, *sets), len(sets[0]), found)
        splits.notes += notes
        if sets[0].tiles:
            splits.tiled = torch.tensor([bool(tiles) for table in sets for tiles in table.tiles])
        return splits

    def view(self, sets: Sequence[FeatureTable], rows: Tensor, copies: int = 0) -> Features:
        """What an evaluator is given. `rows` are in order, and lie within one set."""
        in_val = bool(self.in_val[rows[0]])
        table = sets[in_val]
        own = slice(None) if len(rows) == len(table) else rows - self.boundary if in_val else rows
        augmented = table.augmented[own, :copies] if copies and table.augmented is not None else None
        tiles = tuple(table.tiles[row] for row in torch.arange(len(table))[own].tolist()) if table.tiles else ()
        images = replace(self.images.take(rows), tiles=tiles, mask_names=table.mask_names)
        return replace(images, vectors=table.vectors[own], augmented=augmented)

    def unlabelled(self, sets: Sequence[FeatureTable]) -> Features:
        wanted = self.kept & ~self.labelled
        parts = zip(sets, wanted.split([len(table) for table in sets]), strict=True)
        return replace(self.images.take(wanted), vectors=torch.cat([table.vectors[mask] for table, mask in parts]))

    @property
    def all_trained(self) -> bool:
        """Whether there are labels, and none that is new to the encoders."""
        return bool(self.labelled.any() and self.trained[self.labelled].all())

    def having(self, needs: str | None) -> Tensor:
        """A mask of the images that have what an evaluator needs."""
        if needs is None:
            return torch.ones(len(self.images), dtype=torch.bool)
        if needs == "masks":
            return self.tiled
        values = getattr(self.images, needs)
        if values is None:
            return torch.zeros(len(self.images), dtype=torch.bool)
        return (values >= 0).any(1) if values.ndim == 2 else values >= 0

    def folds(self, needs: str | None) -> list[Fold]:
        """Fit on one set and score the other. Where only one has what is needed, divide that one."""
        usable = self.kept & self.having(needs)
        fitting, val = usable & ~self.in_val, usable & self.in_val
        across = [Fold(_rows(fitting), _rows(val & ~self.trained))]
        for folds in (across, self._within(val, needs), self._within(fitting, needs)):
            if folds := [fold for fold in folds if self._is_sound(fold, needs)]:
                return folds
        return []

    def is_across(self, fold: Fold) -> bool:
        return bool(self.in_val[fold.train[0]] != self.in_val[fold.val[0]])

    def _within(self, usable: Tensor, needs: str | None) -> list[Fold]:
        rows = _rows(usable & ~self.trained)
        if 2 * len(rows) <= usable.sum():  # Most labels were trained on, and the rest is the held-out share.
            scored = [rows]
        else:
            strata = [self.images.domains] if needs == "domains" else [self.images.labels, self.images.domains]
            count = min(max(len(rows) // 1000, FOLDS), 10)  # A fifth, down to a tenth of a large set.
            folds = torch.from_numpy(deal(self.groups[rows.numpy()], count, *(x[rows].numpy() for x in strata)))
            all_scored = needs in BY_CLASS and len(rows) <= MOST_TO_CROSS_VALIDATE
            scored = [rows[folds == fold] for fold in range(count if all_scored else 1)]
        return [Fold(_rows(usable.index_fill(0, part, False)), part.sort().values) for part in scored]

    def _is_sound(self, fold: Fold, needs: str | None) -> bool:
        if len(fold.train) < 2 or not len(fold.val):
            return False
        if needs in (None, "masks"):
            return True
        values = getattr(self.images, needs)[fold.train]
        return bool((values != values.flatten()[0]).any())

    def _first_of_each(self, firsts: np.ndarray) -> Tensor:
        """Within each set one copy of an image stays, and a labelled one if there is any."""
        kept = torch.zeros(len(firsts), dtype=torch.bool)
        for members in (~self.in_val, self.in_val):
            rows = torch.cat([_rows(members & self.labelled), _rows(members & ~self.labelled)])
            kept[rows[np.unique(firsts[rows.numpy()], return_index=True)[1]]] = True
        if count := int((~kept).sum()):
            kind = "copy" if count == 1 else "copies"
            self.notes.append(f"the scores leave out {count:,} exact {kind} of other images")
        return kept

    def _part_the_sets(self, groups: np.ndarray, reason: str) -> None:
        """A group that is in both sets leaves `val`. If most of `val` would, it leaves the fitting set instead."""
        shared = np.intersect1d(*(groups[(self.kept & side).numpy()] for side in (self.in_val, ~self.in_val)))
        if not len(shared):
            return
        in_both = torch.from_numpy(np.isin(groups, shared))
        counted = self.kept & self.labelled if self.labelled.any() else self.kept
        fitting, val = counted & ~self.in_val, counted & self.in_val
        found = f"{int((self.kept & self.in_val & in_both).sum()):,} images {reason}"
        if fitting.any() and (2 * (val & in_both).sum() <= val.sum() or self.trained[in_both].any()):
            self.kept &= ~(in_both & self.in_val)
            self.notes.append(f"{found}, and are not scored")
        elif 2 * (fitting & ~in_both).sum() >= val.sum():
            self.kept &= ~(in_both & ~self.in_val)
            self.notes.append(f"{found}, and the evaluators do not fit on their like")
        else:
            self.kept &= ~((in_both | self.labelled) & ~self.in_val)
            self.notes.append(f"{found}, so val is divided and scored by itself")


def _rows(mask: Tensor) -> Tensor:
    return mask.nonzero()[:, 0]


def describe(
    records: Sequence[Record], classes: Sequence[str], domains: Sequence[str], several: bool = False
) -> Features:
    """All but the vectors."""
    label_sets = torch.full((len(records), len(classes)), -1, dtype=torch.int8) if several else None
    if label_sets is not None:
        places = {name: index for index, name in enumerate(classes)}
        for row, record in zip(label_sets.numpy(), records, strict=True):
            if record.classes or record.difficult:
                row[:] = 0
                row[[places[name] for name in record.classes]] = 1
                row[[places[name] for name in record.difficult]] = -1
    labels, places_of = indices((x.label for x in records), classes), indices((x.domain for x in records), domains)
    return Features(torch.empty(len(records), 0), labels, places_of, tuple(classes), tuple(domains), label_sets)
