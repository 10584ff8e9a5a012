"""Cross-validation of linear classifiers over groups, in memory that does not grow with labels x classes."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from ssltk.inference.groups import deal
from ssltk.tasks.linear import Linear, in_parts

FOLDS, LABELS_FOR_ONE_FOLD = 5, 5000

Fit = Callable[[Tensor], Linear]
"""From the rows of the labels that it may use."""


class Folds:
    """A dictionary of models has one for each fold, fitted without it."""

    def __init__(self, features: Tensor, labels: Tensor, classes: int, groups: Tensor) -> None:
        self.features, self.labels, self.classes = features, labels, classes
        sizes = labels.bincount()
        count = int(sizes[sizes > 0].median().clamp(2, FOLDS))  # More would leave some classes short in each fold.
        self.of = torch.from_numpy(deal(groups.numpy(), count, labels.numpy()))
        self.usable = [fold for fold in self.of.unique().tolist() if len(labels[self.of != fold].unique()) > 1]

    def best_of(self, fits: list[Fit]) -> tuple[Fit, dict[int, Linear]]:
        """The first, unless McNemar's test finds another better."""

        def fitted(fit: Fit, folds: list[int]) -> dict[int, Linear]:
            return {fold: fit((self.of != fold).nonzero()[:, 0]) for fold in folds}

        tried = self.usable[: FOLDS if len(self.labels) < LABELS_FOR_ONE_FOLD else 1]
        best, models = fits[0], fitted(fits[0], tried)
        usual, most = (self.guesses(models) == self.labels).int(), 0
        for fit in fits[1:]:
            theirs = fitted(fit, tried)
            changes = (self.guesses(theirs) == self.labels).int() - usual
            if changes.sum() > max(2 * math.sqrt(changes.abs().sum()), most):
                best, models, most = fit, theirs, int(changes.sum())
        return best, models | fitted(best, self.usable[len(tried) :])

    def guesses(self, models: dict[int, Linear]) -> Tensor:
        return self.each(models, lambda model, part: model(self.features[part]).argmax(1), -1)

    def each(self, models: dict[int, Linear], measure: Callable[[Linear, Tensor], Tensor], otherwise: float) -> Tensor:
        """A value for every image, from its fold's model and some of the rows at a time."""
        values = torch.full((len(self.labels),), otherwise)
        for fold, model in models.items():
            for part in in_parts((self.of == fold).nonzero()[:, 0], self.classes):
                values[part] = measure(model, part)
        return values

    def gathered(self, models: Mapping[int, nn.Module], rows: Tensor) -> tuple[Tensor, Tensor]:
        """The held-out outputs for a few rows, and the rows in the order of those."""
        parts = {fold: rows[self.of[rows] == fold] for fold in models}
        outputs = [model(self.features[parts[fold]]) for fold, model in models.items()]
        return torch.cat(outputs), torch.cat(list(parts.values()))
