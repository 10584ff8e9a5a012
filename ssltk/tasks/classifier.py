"""The classifier that `predict` ships: linear, taught by the unlabelled images too, and calibrated."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssltk.tasks.calibration import calibrate, chance_of_wrong, fit_noise
from ssltk.tasks.familiarity import Likeness, Strangeness
from ssltk.tasks.folds import Fit, Folds
from ssltk.tasks.graph import MOST_IMAGES, Graph, Projection, some_of
from ssltk.tasks.linear import VALUES_AT_ONCE, Linear, fit_closed_form, fit_softmax
from ssltk.tasks.spreading import Spreading, trust_in

LABELS_FOR_LOGISTIC = 500
ROWS_TO_CALIBRATE, FEWEST_FOR_STRANGENESS = 10_000, 4
OPTIMISM, MOST_OPTIMISM = 1.25, 0.3
UNFAMILIAR = 0.5
"""The strangeness from which an image is marked."""
WORTH_CHECKING = 0.2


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
    groups = rows if groups is None else groups
    unseen = rows >= 0 if unseen is None else unseen
    unlabelled = features[:0] if unlabelled is None else unlabelled
    projection, spreading = _from_the_graph(features, labels, classes, unlabelled)
    folds, fits = Folds(features, labels, classes, groups), _candidates(features, labels, classes, spreading)
    best, models = folds.best_of(fits)
    linear = best(rows)

    known = folds.each(models, lambda model, part: model.known[labels[part]], False)
    fair = known & unseen if (known & unseen).any() else known
    sample = rows[fair][some_of(int(fair.sum()), min(ROWS_TO_CALIBRATE, VALUES_AT_ONCE // classes))]
    wrong = torch.zeros(len(rows))
    if len(sample):
        linear, models = _calibrated(linear, models, folds, sample, len(groups[fair].unique()))
        logits, order = folds.gathered(models, sample)
        noise = fit_noise(logits, labels[order])
        wrong = folds.each(models, lambda model, x: chance_of_wrong(model(features[x]), labels[x], *noise), 0.0)
    strangeness, unfamiliar_share = _strangeness(projection, folds, sample)
    return Fitted(
        classifier=Classifier(linear, strangeness),
        spreads=spreading is not None and best is fits[0],
        labels=labels,
        guesses=folds.guesses(models),
        confidences=folds.each(models, lambda model, part: model(features[part]).softmax(1).amax(1), 0.0),
        wrong=wrong * known,
        tested=known & unseen,
        groups=groups,
        unfamiliar_share=unfamiliar_share,
    )


def _candidates(features: Tensor, labels: Tensor, classes: int, spreading: Spreading | None) -> list[Fit]:
    """The usual one first."""

    def on_rows(fit: Callable[[Tensor, Tensor, int], Linear]) -> Fit:
        return lambda rows: fit(features[rows], labels[rows], classes)

    fits = [on_rows(fit_closed_form), on_rows(partial(fit_closed_form, shrinkage=0.003))]
    if len(labels) >= max(LABELS_FOR_LOGISTIC, 10 * classes):
        fits.append(on_rows(fit_softmax))
    return [lambda rows: spreading.fit(rows, labels[rows], classes), *fits] if spreading else fits


def _calibrated(
    linear: Linear, models: dict[int, Linear], folds: Folds, sample: Tensor, groups: int
) -> tuple[Linear, dict[int, Linear]]:
    """The fit on all the labels, and those of the folds."""
    labels, sizes = folds.labels, folds.labels.bincount(minlength=folds.classes)
    # Where most classes cannot be tested, always guessing the commonest would seem perfect.
    log_prior = (sizes.clamp(min=1) / len(labels)).log() * (sizes[sizes > 0].median() > 1)
    logits, order = folds.gathered(models, sample)
    scale, weight = calibrate(logits, labels[order], log_prior, groups)
    linear = linear.scaled(scale, weight * log_prior)

    # Where labels are few or hard, each matters, and the fit on all of them is surer than those of the folds.
    own, held_out = linear(folds.features[order]), scale * logits + weight * log_prior
    lost = (own.argmax(1) == labels[order]).float().mean() - (held_out.argmax(1) == labels[order]).float().mean()
    models = {fold: model.scaled(scale, weight * log_prior) for fold, model in models.items()}
    return linear.scaled(1 + OPTIMISM * float(lost.clamp(0, MOST_OPTIMISM))), models


def _strangeness(projection: Projection, folds: Folds, sample: Tensor) -> tuple[Strangeness | None, float]:
    """Also the share of the held-out images that it marks."""
    if len(sample) < FEWEST_FOR_STRANGENESS:
        return None, 0.0

    def without(fold: int) -> Likeness:
        return Likeness(projection, folds.features[folds.of != fold], folds.labels[folds.of != fold], folds.classes)

    cosines, order = folds.gathered({fold: without(fold) for fold in folds.usable}, sample)
    whole = Likeness(projection, folds.features, folds.labels, folds.classes)
    strangeness = Strangeness.fitted(whole, cosines, folds.labels[order])
    return strangeness, float((strangeness.of_cosines(cosines) > UNFAMILIAR).float().mean())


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
