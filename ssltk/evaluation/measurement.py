"""Run one evaluator on one encoder's features, over all the folds."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from ssltk.contracts.evaluator import Evaluator, Features, Scores
from ssltk.errors import UserError
from ssltk.evaluation.results import numbers_of
from ssltk.evaluation.splits import Fold, Splits
from ssltk.inference.features import FeatureTable

BLOCKS = 10


class Measurement:
    """An evaluator's scores, and what a paired test needs of them. Folds count by their number of images."""

    def __init__(
        self,
        evaluator: Evaluator,
        splits: Splits,
        sets: Sequence[FeatureTable],
        folds: list[Fold],
        tick: Callable[[], None] = lambda: None,
    ) -> None:
        self.evaluator, self.splits, self.sets, self.folds = evaluator, splits, sets, folds
        self.images = splits.images.take(torch.cat([fold.val for fold in folds]))
        self._parts = []
        for fold in folds:
            self._parts.append(scores_of(evaluator, *self.features(fold)))
            tick()
        self.predictions, self.per_image = self._gather("predictions"), self._gather("per_image")
        if self.per_image is None and self.predictions is not None:
            self.per_image = (self.predictions == self.images.labels).double()
        self.scores = self._pooled()
        self.metric = next(iter(numbers_of(self.scores)), None)

    @property
    def headline(self) -> float:
        return self._headline_of(self.scores)

    @property
    def count(self) -> int:
        """How many images the headline rests on."""
        return len(self.images) if self.per_image is None else int(self.per_image.isfinite().sum())

    @property
    def groups(self) -> Tensor:
        """Of the scored images. An interval counts these, since the images of one are right or wrong together."""
        return _numbered(self.images)

    def features(self, fold: Fold) -> tuple[Features, Features]:
        view, evaluator = partial(self.splits.view, self.sets), self.evaluator
        train = view(fold.train, evaluator.train_copies)
        if evaluator.wants_unlabelled:
            train = replace(train, unlabelled=self.splits.unlabelled(self.sets))
        return train, view(fold.val, evaluator.val_copies)

    @cached_property
    def by_block(self) -> Tensor:
        """What each of ten blocks of groups adds to the headline: the jackknife's pseudo-values.

        For a headline that is a mean over images, these are the blocks' own means.
        """
        blocks, values = math.ceil(BLOCKS / len(self.folds)), []
        for fold, part in zip(self.folds, self._parts, strict=True):
            train, val = self.features(fold)
            groups = _numbered(val)
            order = torch.randperm(int(groups.max()) + 1, generator=torch.Generator().manual_seed(0))
            whole = self._headline_of(part)
            for block in range(min(blocks, len(order))):
                rest = val.take(order[groups] % blocks != block)
                without = self._headline_of(plain(self.evaluator.score(train, rest))) if len(rest) else 0.0
                values.append((len(val) * whole - len(rest) * without) / (len(val) - len(rest)))
        return torch.tensor(values, dtype=torch.float64)

    def _headline_of(self, scores: Scores) -> float:
        return numbers_of(scores).get(self.metric or "", math.nan)

    def _gather(self, key: str) -> Tensor | None:
        lists = [part.pop(key, None) for part in self._parts]
        if None in lists:
            return None
        if any(not isinstance(x, list) or len(x) != len(fold.val) for x, fold in zip(lists, self.folds, strict=True)):
            raise UserError(f'{type(self.evaluator).__name__}.score must give "{key}" one entry for each image of val.')
        values = [math.nan if value is None else value for some in lists for value in some]
        return torch.tensor(values, dtype=torch.long if key == "predictions" else torch.float64)

    def _pooled(self) -> Scores:
        scores = dict(self._parts[0])
        if len(self.folds) > 1:
            scores |= _weighted_means(zip(self._parts, (len(fold.val) for fold in self.folds), strict=True))
            by_domain = defaultdict(list)
            for fold, part in zip(self.folds, self._parts, strict=True):
                masks = self.splits.images.take(fold.val).domain_masks()
                for name, numbers in part["domains"].items():
                    by_domain[name].append((numbers, int(masks[name].sum()) if name in masks else 1))
            scores["domains"] = {name: _weighted_means(parts) for name, parts in sorted(by_domain.items())}
            # Each domain counts once in this one, which a small fold that lacks a domain would spoil.
            if across := [part["across_domains"] for part in scores["domains"].values() if "across_domains" in part]:
                scores["across_domains"] = fmean(across)
        if self.predictions is not None and self.evaluator.needs == "labels":
            scores.setdefault("classes", _by_class(self.images, self.predictions))
        return scores


def scores_of(evaluator: Evaluator, train: Features, val: Features) -> Scores:
    scores = evaluator.score(train, val)
    if not isinstance(scores, dict):
        raise UserError(
            f"{type(evaluator).__name__}.score returned a {type(scores).__name__}. Return a dict of numbers."
        )
    if "domains" not in scores:
        parts = {name: evaluator.score(train, val.take(mask)) for name, mask in val.domain_masks().items()}
        scores = {**scores, "domains": {name: numbers_of(plain(part)) for name, part in parts.items()}}
    return plain(scores)


def _numbered(images: Features) -> Tensor:
    assert images.groups is not None
    return images.groups.unique(return_inverse=True)[1]


def _weighted_means(parts: Iterable[tuple[Scores, int]]) -> dict[str, float]:
    sums: dict[str, float] = defaultdict(float)
    weights: dict[str, int] = defaultdict(int)
    for scores, weight in parts:
        for name, value in numbers_of(scores).items():
            sums[name] += weight * value
            weights[name] += weight
    return {name: sums[name] / weights[name] for name in sums}


def _by_class(images: Features, predictions: Tensor) -> Scores:
    labels, predictions = images.labels[predictions >= 0], predictions[predictions >= 0]
    counts = labels.bincount(minlength=len(images.class_names)).tolist()
    right = labels[predictions == labels].bincount(minlength=len(images.class_names)).tolist()
    rows = zip(images.class_names, right, counts, strict=True)
    return {name: {"top1": hits / count, "images": count} for name, hits, count in rows if count}


def plain(value: Any) -> Any:
    """As JSON holds it, which has no NaN."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, int | str | None):
        return value
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return plain(value.tolist()) if hasattr(value, "tolist") else str(value)
