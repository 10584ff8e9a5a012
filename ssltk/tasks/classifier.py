"""The classifier that `predict` ships: linear, taught by the unlabelled images too, and calibrated."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssltk.inference.groups import deal
from ssltk.tasks.calibration import calibrate, chance_of_wrong, fit_noise
from ssltk.tasks.familiarity import Likeness, Strangeness
from ssltk.tasks.graph import MOST_IMAGES, Graph, Projection, some_of
from ssltk.tasks.linear import VALUES_AT_ONCE, Linear, fit_closed_form, fit_softmax, in_parts
from ssltk.tasks.spreading import Spreading, trust_in

FOLDS = 5
LABELS_FOR_LOGISTIC, LABELS_FOR_ONE_FOLD = 500, 5000
ROWS_TO_CALIBRATE, FEWEST_FOR_STRANGENESS = 10_000, 4
OPTIMISM, MOST_OPTIMISM = 1.25, 0.3
UNFAMILIAR = 0.5
"""The strangeness from which an image is marked."""
WORTH_CHECKING = 0.2

Fit = Callable[[Tensor], Linear]
"""From the rows of the labels that it may use."""


class Classifier(nn.Module):
    """Features [images, dim] to the logarithms of probabilities [images, classes]."""

    def __init__(self, linear: Linear, strangeness: Strangeness | None) -> None:
        super().__init__()
        self.linear, self.strangeness = linear, strangeness

    def forward(self, features: Tensor) -> Tensor:
        return hedged(*self.judge(features)).clamp(min=1e-30).log()

    def judge(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The probabilities if every image is of a known class, and each image's strangeness."""
        probabilities = self.linear(features).softmax(1)
        return probabilities, self.strangeness(features) if self.strangeness else torch.zeros_like(probabilities[:, 0])


def hedged(probabilities: Tensor, strangeness: Tensor) -> Tensor:
    """Moved towards even odds until none is over one less the strangeness. The likeliest class stays so."""
    even = 1 / probabilities.shape[1]
    share = (1 - strangeness - even) / (probabilities.amax(1) - even).clamp(min=1e-6)
    return even + share.clamp(0.01, 1.0)[:, None] * (probabilities - even)


@dataclass
class Fitted:
    """Its tensors have a value for each labelled image, from a classifier that saw nothing of the image's group."""

    classifier: Classifier
    spreads: bool
    """Whether the unlabelled images took part."""
    labels: Tensor
    guesses: Tensor
    confidences: Tensor
    wrong: Tensor
    """The chance that the given label is wrong."""
    tested: Tensor
    """Whether that classifier knew the image's class, and the encoder did not know its label."""
    groups: Tensor
    unfamiliar_share: float

    @property
    def doubted(self) -> list[int]:
        """The rows whose labels are worth checking, the likeliest to be wrong first."""
        [rows] = ((self.wrong > WORTH_CHECKING) & (self.guesses != self.labels)).nonzero(as_tuple=True)
        return rows[self.wrong[rows].argsort(descending=True, stable=True)].tolist()


def fit_classifier(
    features: Tensor, labels: Tensor, classes: int, unlabelled: Tensor | None = None, groups: Tensor | None = None
) -> nn.Module:
    """The classifier that `predict` ships: a module from features [images, dim] to logits [images, classes].

    All are on the CPU. `labels` are indices. `unlabelled` [images, dim] are other images that it may learn from, and
    `groups` give each labelled image a number that its near-duplicates share.
    """
    return fit_calibrated(features, labels, classes, unlabelled, groups).classifier


def fit_calibrated(
    features: Tensor,
    labels: Tensor,
    classes: int,
    unlabelled: Tensor | None = None,
    groups: Tensor | None = None,
    unseen: Tensor | None = None,
) -> Fitted:
    """`unseen` marks the images whose labels the encoder did not train on. The others are too easy to calibrate by."""
    rows = torch.arange(len(labels))
    groups, unseen = rows if groups is None else groups, rows >= 0 if unseen is None else unseen
    projection, spreading = _from_the_graph(
        features, labels, classes, features[:0] if unlabelled is None else unlabelled
    )
    fits = [lambda rows: spreading.fit(rows, labels[rows], classes)] if spreading else []
    plain = [fit_closed_form, partial(fit_closed_form, shrinkage=0.003)]
    plain += [fit_softmax] if len(labels) >= max(LABELS_FOR_LOGISTIC, 10 * classes) else []
    fits += [lambda rows, fit=fit: fit(features[rows], labels[rows], classes) for fit in plain]
    folds = _Folds(features, labels, classes, groups)
    best, models = folds.best_of(fits)
    linear = best(rows)

    known = folds.each(models, lambda model, part: model.known[labels[part]], False)
    fair = known & unseen if (known & unseen).any() else known
    sample = rows[fair][some_of(int(fair.sum()), min(ROWS_TO_CALIBRATE, VALUES_AT_ONCE // classes))]
    guesses = folds.guesses(models)
    confidences, wrong, strangeness, unfamiliar = torch.zeros(len(rows)), torch.zeros(len(rows)), None, 0.0
    if len(sample):
        sizes = labels.bincount(minlength=classes)
        # Where most classes cannot be tested, always guessing the commonest would seem perfect.
        log_prior = (sizes.clamp(min=1) / len(labels)).log() * (sizes[sizes > 0].median() > 1)
        logits, order = folds.gathered(models, sample)
        scale, prior_weight = calibrate(logits, labels[order], log_prior, len(groups[fair].unique()))
        models = {fold: model.scaled(scale, prior_weight * log_prior) for fold, model in models.items()}
        guesses = folds.guesses(models)
        confidences = folds.each(models, lambda model, part: model(features[part]).softmax(1).amax(1), 0.0)
        noise = fit_noise(folds.gathered(models, sample)[0], labels[order])
        wrong = folds.each(
            models, lambda model, part: chance_of_wrong(model(features[part]), labels[part], *noise), 0.0
        )

        # Where labels are few or hard, each matters, and the fit on all of them is surer than those on the folds.
        linear = linear.scaled(scale, prior_weight * log_prior)
        lost = (linear(features[sample]).argmax(1) == labels[sample]).float() - (guesses == labels)[sample].float()
        linear = linear.scaled(1 + OPTIMISM * float(lost.mean().clamp(0, MOST_OPTIMISM)))
    if len(sample) >= FEWEST_FOR_STRANGENESS:
        by_fold = {
            x: Likeness(projection, features[kept], labels[kept], classes) for x in models for kept in [folds.of != x]
        }
        cosines, order = folds.gathered(by_fold, sample)
        strangeness = Strangeness.fitted(Likeness(projection, features, labels, classes), cosines, labels[order])
        unfamiliar = float((strangeness.of_cosines(cosines) > UNFAMILIAR).float().mean())
    spreads = bool(spreading) and best is fits[0]
    classifier = Classifier(linear, strangeness)
    return Fitted(classifier, spreads, labels, guesses, confidences, wrong * known, known & unseen, groups, unfamiliar)


def _from_the_graph(
    features: Tensor, labels: Tensor, classes: int, unlabelled: Tensor
) -> tuple[Projection, Spreading | None]:
    """The map that tightens the clusters, about the labels' centre. And a way to spread labels, if that helps."""
    has_room = len(features) <= MOST_IMAGES // 2
    some = features if has_room else features[some_of(len(features), MOST_IMAGES // 2)]
    images = torch.cat([some, unlabelled[some_of(len(unlabelled), MOST_IMAGES - len(some))]])
    graph, centre = Graph(images), F.normalize(features).mean(0)
    projection = graph.projection()
    trust = 0.0
    if has_room and len(unlabelled) and len(images) * classes <= 4 * VALUES_AT_ONCE:
        guesses = fit_closed_form(features, labels, classes)(images[len(features) :]).argmax(1)
        trust = trust_in(graph, projection(features), labels, guesses)
    return Projection(centre, projection.weights), Spreading(graph, images, centre, trust) if trust else None


class _Folds:
    """Cross-validation over groups. A dictionary of models has one for each fold, fitted without it."""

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
