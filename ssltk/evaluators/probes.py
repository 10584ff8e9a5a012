"""The linear probe that several evaluators share: logistic regression, with its penalty tuned."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ssltk.contracts.evaluator import Features
from ssltk.tasks.logistic import Logistic, fit_logistic

PENALTIES, USUAL_PENALTY = (1.0, 1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6), 1e-2
FEWEST_TO_TUNE, MOST_CLASSES_TO_TUNE = 200, 200

Targets = Callable[[Features], Tensor]
"""Class indices [images] for a softmax, or label sets [images, classes] for a sigmoid each."""
Merit = Callable[[Tensor, Tensor], float]
"""From logits and targets. Higher is better."""


class Probe:
    """Its penalty is chosen on a tenth of `train`, and then it is fitted again on all of it."""

    def __init__(self, train: Features, targets: Targets, classes: int, epochs: int, merit: Merit) -> None:
        self.train, self.penalty = train, _best_penalty(train, targets, classes, epochs, merit)
        self._grid = _fit(train, targets(train), classes, [self.penalty], epochs)

    def logits(self, vectors: Tensor) -> Tensor:
        return self._grid(vectors)[0]


def accuracy(logits: Tensor, labels: Tensor, top: int = 1) -> float:
    return (logits.topk(min(top, logits.shape[1])).indices == labels[:, None]).any(1).double().mean().item()


def _best_penalty(train: Features, targets: Targets, classes: int, epochs: int, merit: Merit) -> float:
    if len(train) < FEWEST_TO_TUNE:
        return USUAL_PENALTY
    if classes > MOST_CLASSES_TO_TUNE and targets(train).ndim == 1:
        # The grid costs its size times the classes. What carries over from some classes is penalty x images.
        largest = targets(train).bincount().argsort(descending=True, stable=True)[:MOST_CLASSES_TO_TUNE]
        some = train.take(torch.isin(targets(train), largest))
        some = replace(some, labels=targets(some).unique(return_inverse=True)[1])
        return _best_penalty(some, lambda x: x.labels, len(largest), epochs, merit) * len(some) / len(train)
    fitting, held = train.split()
    grid = _fit(fitting, targets(fitting), classes, PENALTIES, epochs)(held.vectors)
    merits = [merit(logits, targets(held)) for logits in grid]
    return PENALTIES[merits.index(max(merits))]


def _fit(train: Features, targets: Tensor, classes: int, penalties: Sequence[float], epochs: int) -> Logistic:
    vectors = train.vectors if train.augmented is None else train.augmented
    return fit_logistic(vectors, targets, classes, penalties, epochs)
