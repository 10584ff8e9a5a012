"""A linear classifier that also learns from the unlabelled images, by spreading the labels along their graph."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ssltk.tasks.graph import Graph
from ssltk.tasks.linear import IMPOSSIBLE, Linear, centred, fit_closed_form, tempered

SHARPNESS, SHRINKAGE = 3.0, 0.2
AMPLE_IMAGES, CLUSTERED, PRESENT, DOMINANT = (2, 20), (0.04, 0.15), (0.4, 0.7), (0.55, 0.35)
"""For each test of `trust_in`: where the graph begins to count, and where it counts in full."""


def trust_in(graph: Graph, tightened: Tensor, labels: Tensor, guesses: Tensor) -> float:
    """The graph's share, from 0 to 1. Its first images have the `labels`, and `tightened` is their projection.
    `guesses` are the other images' classes, by the labels alone.

    Cross-validation on a few labels cannot tell, and is blind to the classes that the unlabelled images lack. So there
    are four other tests: many images for each label; labels of one class that lie nearer to each other than to the
    rest; labels of the typical class that unlabelled images have among their neighbours; and no class that has most of
    the images, which the graph would share out among the others.
    """
    counts, unlabelled = labels.bincount(), graph.neighbours[len(labels) :]
    ample = ramp(math.log(len(unlabelled) / len(labels)), *map(math.log, AMPLE_IMAGES))

    sums, own = torch.zeros(len(counts), tightened.shape[1]).index_add_(0, labels, tightened), tightened.square().sum()
    alike, pairs = sums.square().sum(), counts.square().sum()
    gap = (alike - own) / (pairs - len(labels)) - (sums.sum(0).square().sum() - alike) / (len(labels) ** 2 - pairs)
    # By chance the gap is about one over the number of labels.
    clustered = ramp(float(gap) - 1 / len(labels), *CLUSTERED) if len(labels) < pairs < len(labels) ** 2 else 1.0

    links = unlabelled.flatten().bincount(minlength=len(labels))[: len(labels)]
    usual = unlabelled.numel() / len(graph.neighbours)
    presence = (labels.bincount(links.float()) / counts)[counts > 0].median() / usual

    even = 1 / max(int((counts > 0).sum()), 2)
    dominance = (int(guesses.bincount().max()) / len(guesses) - even) / (1 - even)
    return ample * clustered * ramp(float(presence), *PRESENT) * ramp(dominance, *DOMINANT)


class Spreading:
    """`features` are the graph's, with the labelled first. What does not depend on the labels serves all folds."""

    def __init__(self, graph: Graph, features: Tensor, centre: Tensor, trust: float) -> None:
        self.graph, self.features, self.centre, self.trust = graph, features, centre, trust
        self.units = centred(features, centre)
        self.scatter = self.units.T @ self.units
        self.smoothed = graph.smooth(centred(features, F.normalize(features).mean(0)))

    def fit(self, rows: Tensor, labels: Tensor, classes: int) -> Linear:
        """From the labels of some `rows`: classify the smoothed features, smooth the answers, and learn from those."""
        own = fit_closed_form(self.features[rows], labels, classes, centre=self.centre)
        logits = fit_closed_form(self.smoothed[rows], labels, classes)(self.smoothed)
        shares = (SHARPNESS / _spread(logits[:, own.known]) * logits).where(own.known, IMPOSSIBLE).softmax(1)
        shares[rows] = F.one_hot(labels, classes).float()
        spread = self._discriminant(F.normalize(self.graph.smooth(shares), p=1), own.known)

        first, second = (
            part.scaled(share / _spread((self.units @ part.weights + part.bias)[:, own.known]))
            for part, share in ((spread, 2 * self.trust), (own, 2 * (1 - self.trust)))
        )
        bias = (first.bias + second.bias).where(own.known, IMPOSSIBLE)
        return Linear(self.centre, first.weights + second.weights, bias)

    def _discriminant(self, shares: Tensor, known: Tensor) -> Linear:
        """Linear discriminant analysis, in which each image belongs to the classes by its `shares`."""
        sizes = shares.sum(0).clamp(min=1e-12)
        means = shares.T @ self.units / sizes[:, None]
        within = (self.scatter - means.T * sizes @ means).double()
        floor = SHRINKAGE * tempered(within) * within.diagonal().mean().clamp(min=1e-4)
        weights = torch.linalg.solve(within + floor * torch.eye(len(within)), means.double().T)
        return Linear(self.centre, weights, (-(means * weights.T).sum(1) / 2).where(known, IMPOSSIBLE))


def ramp(value: float, start: float, full: float) -> float:
    return min(max((value - start) / (full - start), 0), 1)


def _spread(logits: Tensor) -> float:
    return max(float(logits.var(1, correction=0).mean().sqrt()), 1e-12)
