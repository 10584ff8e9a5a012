"""The encoders that a run could hand back, trained or not and whitened or not, and the choice among them."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ssltk.contracts.context import Context
from ssltk.contracts.encoder import Encoder
from ssltk.contracts.evaluator import Evaluator, Features, Scores
from ssltk.encoders.adapter import TimmEncoder
from ssltk.evaluation.measurement import Measurement
from ssltk.evaluation.results import CONTROL, START, TRAINED
from ssltk.evaluation.splits import Splits
from ssltk.evaluation.verdict import has_lost_its_rank, is_constant
from ssltk.evaluators.knn import Knn
from ssltk.evaluators.multilabel import Multilabel
from ssltk.inference.features import FeatureTable
from ssltk.inference.forward import Tap
from ssltk.tasks.linear import fit_closed_form, in_parts
from ssltk.tasks.whitening import fit_whitening

METRICS = "top1", "across_domains", "map"
MOST_LOST = 0.0025
"""Of any score, against the start."""


@dataclass(frozen=True, eq=False)
class Candidate:
    kind: str
    """`TRAINED`, `START`, or `CONTROL` for any other that needed no training."""
    encoder: Encoder
    precision: str
    tables: Mapping[Tap, Sequence[FeatureTable]]
    origin: "tuple[Candidate, FeatureTable] | None" = None
    """If `with_whitening` made it: of which other, and by which sample."""

    @property
    def whitened(self) -> bool:
        return self.origin is not None

    @property
    def fitting(self) -> FeatureTable:
        return self.tables[Tap()][0]

    @property
    def is_whitened(self) -> bool:
        return isinstance(self.encoder, TimmEncoder) and self.encoder.is_whitened

    @property
    def name(self) -> str:
        called = "the trained encoder" if self.kind == TRAINED else "the start"
        return f"{called} at {self.encoder.size} px{', whitened' * self.whitened}"

    def fitting_without(self, rows: Tensor) -> FeatureTable:
        """With a whitening that has not seen those images. It suits those that it was fitted on too well."""
        if not self.origin:
            return self.fitting
        plain, sample = self.origin[0].fitting, self.origin[1]
        sample = sample.take(np.flatnonzero(~np.isin(sample.pixel_digests, plain.pixel_digests[rows.numpy()])).tolist())
        return replace(plain, vectors=F.linear(plain.vectors, *fit_whitening(sample.vectors, sample.domains)))

    def with_whitening(self, sample: FeatureTable) -> "Candidate | None":
        """Its features follow from these ones, so no image is read. None if it has no place for the layer."""
        weight, bias = fit_whitening(sample.vectors, sample.domains)
        encoder = self.encoder.ending_in((weight, bias)) if isinstance(self.encoder, TimmEncoder) else None
        if encoder is None:
            return None

        def mapped(table: FeatureTable) -> FeatureTable:
            copies = None if table.augmented is None else F.linear(table.augmented, weight, bias)
            return replace(table, vectors=F.linear(table.vectors, weight, bias), augmented=copies)

        tables = {tap: [*map(mapped, sets)] if tap.layer == "features" else sets for tap, sets in self.tables.items()}
        return Candidate(CONTROL if self.kind == START else self.kind, encoder, self.precision, tables, (self, sample))


class _ClosedForm(Evaluator):
    """The fit that `predict` begins with. All of `predict`, for each candidate and fold, would outlast the training."""

    needs = "labels"

    def score(self, train: Features, val: Features) -> Scores:
        classes = len(train.class_names)
        linear = fit_closed_form(train.vectors.nan_to_num(0, 0, 0), train.labels, classes)
        guesses = torch.cat([linear(part).argmax(1) for part in in_parts(val.vectors, classes)])
        return {"top1": (guesses == val.labels).double().mean().item(), "domains": {}}


class Contest:
    """Cross-validation within the fitting set. `as_scored` aligns a table as the evaluators would have it."""

    def __init__(
        self, start: Candidate, splits: Splits, context: Context, as_scored: Callable[[FeatureTable], FeatureTable]
    ) -> None:
        self.start, self.splits, self.as_scored = start, splits, as_scored
        several = splits.images.label_sets is not None
        self.folds = splits.folds("label_sets" if several else "labels")
        self.images = sum(len(fold.val) for fold in self.folds)
        self.evaluators: dict[str, Evaluator] = (
            {"multilabel": Multilabel(context)} if several else {"linear": _ClosedForm(), "knn": Knn(context)}
        )
        self.scores: dict[Candidate, dict[str, float]] = {}

    def winner(self, candidates: Sequence[Candidate]) -> Candidate:
        """Of those that no score finds worse than the start, the best on average. Otherwise the first.

        A difference of one image is a tie, which goes to the earlier. Without labels only a collapse rules one out.
        """
        if not self.folds:
            start = self.start.fitting.vectors
            return next((x for x in candidates if x is self.start or not _has_collapsed(x, start)), candidates[0])
        one_image, floor = 1.01 / self.images, self._scores_of(self.start)
        best: Candidate | None = None
        for candidate in candidates:
            scores = self._scores_of(candidate)
            is_safe = all(value >= floor[key] - max(MOST_LOST, one_image) for key, value in scores.items())
            if is_safe and (best is None or fmean(scores.values()) > fmean(self.scores[best].values()) + one_image):
                best = candidate
        return best or candidates[0]

    def _scores_of(self, candidate: Candidate) -> dict[str, float]:
        if candidate not in self.scores:
            sums: dict[str, float] = defaultdict(float)
            for fold in self.folds:
                sets = [self.as_scored(candidate.fitting_without(fold.val))]
                for name, evaluator in self.evaluators.items():
                    found = Measurement(evaluator, self.splits, sets, [fold]).scores
                    for metric in (x for x in METRICS if found.get(x) is not None):
                        sums[f"{name} {metric}"] += found[metric] * len(fold.val) / self.images
            self.scores[candidate] = dict(sums)
        return self.scores[candidate]


def _has_collapsed(candidate: Candidate, start: Tensor) -> bool:
    return is_constant(candidate.fitting.vectors) or has_lost_its_rank(candidate.fitting.vectors, start)
