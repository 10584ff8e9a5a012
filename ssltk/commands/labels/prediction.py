"""What `predict` returns."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from ssltk.errors import UserError


class Doubt(NamedTuple):
    """A given label that may well be wrong, by a classifier which never saw the image."""

    key: str
    label: str
    suggested: str
    confidence: float
    path: str | None


class _Fields(NamedTuple):
    keys: np.ndarray
    """[images], as `embed` gives them."""
    labels: np.ndarray
    """[images], text. Several classes have "|" between them."""
    confidences: np.ndarray
    """[images]: the probability that the label is right, or that the interval holds the value. 1 where it was given."""
    accuracy: float | None
    """The share of SOURCE's unlabelled images to expect right. None where the labels allow no fair test."""
    doubted: list[Doubt]
    """The most doubtful first."""
    to_label: list[str]
    """The keys of the images whose labels would teach the most, the best first."""


class Prediction(_Fields):
    """It unpacks into six fields. The others are attributes, which are None where the kind of label has none."""

    interval: tuple[float, float] | None = None
    """Of `accuracy`, at 95%."""
    classes: tuple[str, ...] | None = None
    probabilities: np.ndarray | None = None
    """[images, classes]."""
    recall: Mapping[str, float] | None = None
    """By class, the share of its images to expect found. NaN for one that has too few labels to be tested."""
    unfamiliar: np.ndarray | None = None
    """[images], bool: unlike every labelled image."""
    thresholds: Mapping[str, float] | None = None
    """With several classes an image: the probability from which each is given."""
    average_precisions: Mapping[str, float] | None = None
    values: np.ndarray | None = None
    """[images], where the labels are numbers."""
    intervals: np.ndarray | None = None
    """[images, 2]: nine in ten hold the true value."""
    paths: np.ndarray | None = None
    """[images], for packed shards: the original files."""

    def having(self, **attributes: Any) -> Self:
        """A copy with other values for some fields or attributes."""
        copy = type(self)(*(attributes.pop(name, value) for name, value in zip(self._fields, self, strict=True)))
        vars(copy).update(vars(self) | attributes)
        return copy

    @property
    def columns(self) -> dict[str, np.ndarray]:
        """Those of the CSV file."""
        answers = {"label": self.labels, "confidence": self.confidences}
        if self.values is not None and self.intervals is not None:
            answers = {"value": self.values, "low": self.intervals[:, 0], "high": self.intervals[:, 1]}
        elif self.thresholds is not None:
            answers = {"labels": self.labels, "confidence": self.confidences}
        columns = {"key": self.keys, **answers, "unfamiliar": self.unfamiliar, "path": self.paths}
        return {name: column for name, column in columns.items() if column is not None}

    def to_frame(self) -> Any:
        """A pandas DataFrame with the CSV file's columns."""
        try:
            import pandas
        except ImportError:
            raise UserError("to_frame needs pandas. Run: pip install pandas") from None
        return pandas.DataFrame(self.columns)

    def __repr__(self) -> str:
        facts = [f"{len(self.keys):,} images", f"{len(self.classes):,} classes" if self.classes else "a value each"]
        if self.accuracy is not None and self.interval:
            facts.append(f"expect {self.accuracy:.1%} ({self.interval[0]:.0%} to {self.interval[1]:.0%})")
        if self.unfamiliar is not None:
            facts.append(f"{self.unfamiliar.sum():,} unfamiliar")
        return f"Prediction({', '.join(facts)}, {len(self.doubted):,} doubted, {len(self.to_label):,} to label)"
