"""Fit a classifier on a source's labelled images, and say what to expect of it. `predict` and `export` share this."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from scipy.stats import binomtest
from torch import Tensor

from ssltk import console
from ssltk.commands.embedder import Embedder, check_finite
from ssltk.data.records import Record, in_order
from ssltk.data.sources import Source
from ssltk.errors import UserError
from ssltk.inference.domains import Means
from ssltk.inference.features import FeatureTable
from ssltk.inference.neighbours import among, originals
from ssltk.tasks.classifier import Classifier, Fitted, fit_calibrated

ODDS_TO_DOUBT = 2


class Doubt(NamedTuple):
    """A given label, and the one that a classifier which never saw the image finds much likelier."""

    key: str
    label: str
    suggested: str
    confidence: float
    path: str | None


@dataclass
class Learned:
    classifier: Classifier
    classes: tuple[str, ...]
    images: FeatureTable
    means: Means
    """The domains' means, if the features were aligned."""
    accuracy: float | None
    """By cross-validation, where the labels allow it."""
    doubted: list[Doubt]
    """The most doubtful first."""


def check_labels(source: Source) -> None:
    """Refuse what can be refused before the model is loaded."""
    if source.counted:
        _check_classes(source.classes, source.name)


def learn(embedder: Embedder, source: Source) -> Learned:
    found = embedder.embed_source(source, "labelled", labelled_only=True)
    names = [_only_label(record) for record in found.records]
    classes = in_order(set(names))
    _check_classes(classes, source.name)
    check_finite(found)
    found, means = embedder.align(found, embedder.stored_means)
    indices = {name: index for index, name in enumerate(classes)}
    labels = torch.tensor([indices[name] for name in names])
    unseen = torch.from_numpy(~among(embedder.settings.card.trained_labels, found))
    fitted = fit_calibrated(found.vectors, labels, len(classes), torch.from_numpy(originals(found)), unseen)
    accuracy = _say_accuracy(fitted, labels, classes, unseen)
    return Learned(fitted.classifier, classes, found, means, accuracy, _doubts(fitted, labels, classes, found.records))


def _check_classes(classes: tuple[str, ...], source: str) -> None:
    if len(classes) < 2:
        found = f"only the class '{classes[0]}'" if classes else "no labels"
        raise UserError(
            f"{source} has {found}, and a classifier needs two classes. Put images of each class in a folder of its "
            "own, or give a table with a label column. To find more images like some, use ssltk neighbours."
        )


def _only_label(record: Record) -> str:
    if len(record.classes) > 1:
        raise UserError(
            f"{record.name} has several labels ({', '.join(record.classes)}), and the classifier gives each image one. "
            "Give a table with one label an image, or fit your own classifier on the features from ssltk embed."
        )
    return record.classes[0]


def _say_accuracy(fitted: Fitted, labels: Tensor, classes: tuple[str, ...], unseen: Tensor) -> float | None:
    if copies := int((~fitted.distinct).sum()):
        console.say("note", f"{copies:,} of the labelled images are copies of others, and each counts once")
    scored = fitted.judged & fitted.distinct
    if not scored.any():
        console.say("accuracy", "unknown, and the confidences are not calibrated: that takes two images of each class")
        return None
    if not (scored & unseen).any():
        console.say("accuracy", "unknown, and the confidences are too high: the encoder trained on all of these labels")
        return None
    if seen := int((scored & ~unseen).sum()):
        console.say("note", f"the encoder trained on {seen:,} of the labels, so the accuracy is that on the others")
    scored &= unseen
    right = (fitted.held_out.argmax(1) == labels)[scored].double()
    accuracy = float(right.mean())
    low, high = binomtest(int(right.sum()), len(right)).proportion_ci(method="wilson")
    text = f"expect {accuracy:.1%} (95% interval {low:.0%} to {high:.0%}), by cross-validation on {len(right):,} labels"
    console.say("accuracy", text)

    counts = labels[scored].bincount()
    balanced = float((labels[scored].bincount(right) / counts)[counts > 0].mean())
    if abs(balanced - accuracy) > 0.05:
        console.say("note", f"that assumes classes as uneven as in the labels. With even ones, expect {balanced:.1%}")
    sizes = Counter(labels[fitted.distinct].tolist())
    if lone := [name for index, name in enumerate(classes) if sizes[index] == 1]:
        listed = ", ".join(lone[:5]) + (f" and {len(lone) - 5:,} more" if len(lone) > 5 else "")
        console.say("note", f"only one label for {listed}: too few to test, so not part of the accuracy. Label more")
    return accuracy


def _doubts(fitted: Fitted, labels: Tensor, classes: tuple[str, ...], records: Sequence[Record]) -> list[Doubt]:
    confidences, guesses = fitted.held_out.max(1)
    odds = confidences / fitted.held_out.gather(1, labels[:, None])[:, 0].clamp(min=1e-30)
    [rows] = (fitted.judged & (odds >= ODDS_TO_DOUBT)).nonzero(as_tuple=True)
    return [
        Doubt(records[row].key, classes[labels[row]], classes[guesses[row]], float(confidences[row]), records[row].path)
        for row in rows[odds[rows].argsort(descending=True, stable=True)].tolist()
    ]
