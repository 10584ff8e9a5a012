"""What each domain adds to its images' features, told apart from which classes it happens to hold.

A domain's mean is its offset only if it has the usual mix of classes. A batch of one class, less its own mean, would
lose that class. So a domain's own mean counts as far as one of two signs says that its mix is usual.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ssltk.inference.domains import (
    FEWEST_FOR_A_MEAN,
    FEWEST_TO_TRUST,
    Domains,
    Means,
    aligned,
    less_nearest_mean,
    rows_by_domain,
)
from ssltk.inference.groups import deal
from ssltk.tasks.linear import fit_closed_form, in_parts
from ssltk.tasks.spreading import ramp

SAME_SHARES = (0.55, 0.35)
"""Of the most that a guessed class exceeds its usual share, from 0 to 1: where the mean counts not, and fully."""
SAME_SPREAD = (0.55, 0.85)
"""Of the variance that lies between the classes, as a share of what is usual. No offset can hide this."""
MOST_DIRECTIONS = 100


def domain_offsets(
    vectors: Tensor, domains: Domains, labels: Tensor, classes: int, known: Means, fewest: int = FEWEST_FOR_A_MEAN
) -> dict[str, list[float]]:
    """The `known` means, and what each other domain's unit features should lose. `labels` are indices, or -1."""
    units, rows, given = F.normalize(vectors), rows_by_domain(domains), labels >= 0
    usual = torch.tensor([row for some in rows.values() if given[some].any() for row in some])
    choices = torch.tensor(list(known.values())) if known else units[usual].mean(0, keepdim=True)
    means = {name: list(mean) for name, mean in known.items()}
    for name in rows.keys() - known.keys():
        own = units[rows[name]].mean(0, keepdim=True)
        means[name] = (own - less_nearest_mean(own, choices))[0].tolist()
    units = aligned(vectors, domains, means)

    model = fit_closed_form(units[given], labels[given], classes)
    guesses = torch.cat([model(part).argmax(1) for part in in_parts(units, classes)]).where(~given, labels)
    centres = torch.zeros(classes, units.shape[1]).index_add_(0, guesses[usual], units[usual])
    centres = (centres / guesses[usual].bincount(minlength=classes).clamp(min=1)[:, None])[:MOST_DIRECTIONS]
    directions = torch.linalg.svd(centres - centres.mean(0), full_matrices=False).Vh[: len(centres) - 1]

    def describe(some: Tensor) -> tuple[Tensor, Tensor, float]:
        mean = units[some].mean(0)
        between = ((units[some] - mean) @ directions.T).square().sum() / (units[some] - mean).square().sum().clamp(
            1e-12
        )
        return mean, guesses[some].bincount(minlength=classes) / len(some), max(float(between), 1e-6)

    usual_mean, usual_shares, usual_between = describe(usual)
    for name, some in rows.items():
        if name not in known and len(some) >= fewest:
            mean, shares, between = describe(torch.tensor(some))
            excess = ((shares - usual_shares) / (1 - usual_shares).clamp(min=1e-6)).max()
            weight = max(ramp(float(excess), *SAME_SHARES), ramp(between / usual_between, *SAME_SPREAD))
            means[name] = (torch.tensor(means[name]) + weight * (mean - usual_mean)).tolist()
    return dict(sorted(means.items()))


def offsets_that_help(vectors: Tensor, domains: Domains, labels: Tensor, classes: int) -> Means:
    """None, if there is nothing to align, or if held-out labels say that it does harm."""
    if len(rows_by_domain(domains)) < 2:
        return {}
    means = domain_offsets(vectors, domains, labels, classes, {}, FEWEST_TO_TRUST)
    if torch.tensor(list(means.values())).std(0).max() < 1e-6:
        return {}
    given = labels >= 0
    plain, moved = (
        _held_out_right(x[given], labels[given], classes) for x in (vectors, aligned(vectors, domains, means))
    )
    changes = moved - plain
    return {} if changes.sum() < -math.sqrt(changes.abs().sum()) else means


def _held_out_right(features: Tensor, labels: Tensor, classes: int) -> Tensor:
    right, folds = (
        torch.zeros(len(labels)),
        torch.from_numpy(deal(torch.arange(len(labels)).numpy(), 2, labels.numpy())),
    )
    for held in (folds == 0, folds == 1):
        model = fit_closed_form(features[~held], labels[~held], classes)
        guesses = torch.cat([model(part).argmax(1) for part in in_parts(features[held], classes)])
        right[held] = (guesses == labels[held]).float()
    return right
