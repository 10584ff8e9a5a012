"""Linear probes on cached features. A whole grid of L2 penalties trains at once, as one wide layer."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from einops import rearrange
from torch import Tensor

from ssltk import console
from ssltk.contracts.evaluator import Features
from ssltk.evaluators.preconditioner import Whitening

PENALTIES, USUAL_PENALTY = (1.0, 1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6), 1e-2
FEWEST_TO_TUNE, MOST_CLASSES_TO_TUNE = 200, 200
BATCH = 1024
# A small set gets more than its epochs: up to these steps, for as long as they take under so many multiplications.
AMPLE_STEPS, AMPLE_WORK = 300, 2e11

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


def _fit(
    train: Features, targets: Tensor, classes: int, penalties: Sequence[float], epochs: int
) -> Callable[[Tensor], Tensor]:
    """Minimise the mean loss + penalty / 2 |W|² on standardised features, by preconditioned SGD with momentum."""
    whitening = Whitening(train.vectors if train.augmented is None else train.augmented.flatten(0, 1))
    decay = torch.tensor(penalties).repeat_interleave(classes)
    # Along each principal axis the step is the inverse of a bound on the curvature, so all axes converge alike.
    pace = 1 / (0.1 * whitening.variances[:, None] + decay + 1e-5)
    weights, bias = torch.zeros_like(pace), torch.zeros(len(decay))
    velocity, bias_velocity = torch.zeros_like(weights), torch.zeros_like(bias)

    def logits_of(inputs: Tensor) -> Tensor:
        return whitening.times(inputs, weights).add_(bias).unflatten(1, (-1, classes))

    batches = math.ceil(len(train) / BATCH)
    affordable = int(AMPLE_WORK / (len(train) / batches * weights.numel()))
    steps = max(epochs * batches, min(AMPLE_STEPS, max(affordable, AMPLE_STEPS // 5)))
    generator = torch.Generator().manual_seed(0)
    order: list[Tensor] = []
    with console.progress("probe", steps) as advance:
        for step in range(steps):
            order = order or list(torch.randperm(len(train), generator=generator).chunk(batches))
            rows = order.pop()
            inputs = whitening.standardised(_drawn(train, rows, generator))
            errors = _errors(logits_of(inputs), targets[rows]).flatten(1).div_(len(rows))
            gradient = whitening.gradient(inputs, errors).addcmul_(weights, decay)
            rate = 0.1 * (1 + math.cos(math.pi * step / steps)) / 2
            weights.sub_(velocity.mul_(0.9).addcmul_(gradient, pace), alpha=rate)
            bias.sub_(bias_velocity.mul_(0.9).add_(errors.sum(0), alpha=10), alpha=rate)
            advance(1)
    return lambda vectors: rearrange(logits_of(whitening.standardised(vectors)), "b g c -> g b c")


def _drawn(train: Features, rows: Tensor, generator: torch.Generator) -> Tensor:
    if train.augmented is None:
        return train.vectors[rows]
    return train.augmented[rows, torch.randint(train.augmented.shape[1], rows.shape, generator=generator)]


def _errors(logits: Tensor, targets: Tensor) -> Tensor:
    """The loss's gradient with respect to the logits [images, penalties, classes], which it may overwrite."""
    if targets.ndim == 2:
        return (logits.sigmoid() - targets[:, None]) * (targets[:, None] >= 0)
    # Without the floor, the least likely classes get denormal numbers, which a CPU multiplies slowly.
    errors = logits.sub_(logits.amax(-1, keepdim=True)).clamp_(min=-30).exp_()
    errors /= errors.sum(-1, keepdim=True)
    errors[torch.arange(len(targets)), :, targets] -= 1
    return errors
