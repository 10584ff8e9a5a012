"""Logistic regression. A whole grid of L2 penalties trains at once, as one wide layer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from einops import rearrange
from torch import Tensor

from ssltk import console
from ssltk.tasks.preconditioner import Whitening

BATCH = 1024
# A small set gets more than its epochs: up to these steps, for as long as they take under so many multiplications.
AMPLE_STEPS, AMPLE_WORK = 300, 2e11


@dataclass(frozen=True)
class Logistic:
    whitening: Whitening
    weights: Tensor
    """[axes, penalties x classes], along the whitening's axes."""
    bias: Tensor
    classes: int

    def __call__(self, vectors: Tensor) -> Tensor:
        """Logits [penalties, images, classes]."""
        return rearrange(self.of_standardised(self.whitening.standardised(vectors)), "b g c -> g b c")

    def of_standardised(self, inputs: Tensor) -> Tensor:
        return self.whitening.times(inputs, self.weights).add_(self.bias).unflatten(1, (-1, self.classes))

    def as_linear(self) -> tuple[Tensor, Tensor]:
        """The weights [dim, penalties x classes] and the bias that give the logits from the plain vectors."""
        whitening = self.whitening
        weights = whitening.times(whitening.deviation.reciprocal().diag(), self.weights)
        return weights, self.bias - whitening.mean @ weights


def fit_logistic(
    vectors: Tensor, targets: Tensor, classes: int, penalties: Sequence[float], epochs: int = 10
) -> Logistic:
    """Minimise the mean loss + penalty / 2 |W|² on standardised features, by preconditioned SGD with momentum.

    `vectors` are [images, dim], or [images, copies, dim] to draw from. `targets` are class indices [images] for a
    softmax, or [images, classes] of 1, 0 and -1 (ignored) for a sigmoid each.
    """
    whitening = Whitening(vectors.flatten(0, -2))
    decay = torch.tensor(penalties).repeat_interleave(classes)
    # Along each principal axis the step is the inverse of a bound on the curvature, so all axes converge alike.
    pace = 1 / (0.1 * whitening.variances[:, None] + decay + 1e-5)
    weights, bias = torch.zeros_like(pace), torch.zeros(len(decay))
    velocity, bias_velocity = torch.zeros_like(weights), torch.zeros_like(bias)
    fitted = Logistic(whitening, weights, bias, classes)

    batches = math.ceil(len(vectors) / BATCH)
    affordable = int(AMPLE_WORK / (len(vectors) / batches * weights.numel()))
    steps = max(epochs * batches, min(AMPLE_STEPS, max(affordable, AMPLE_STEPS // 5)))
    generator = torch.Generator().manual_seed(0)
    order: list[Tensor] = []
    with console.progress("probe", steps) as advance:
        for step in range(steps):
            order = order or list(torch.randperm(len(vectors), generator=generator).chunk(batches))
            rows = order.pop()
            inputs = whitening.standardised(_drawn(vectors, rows, generator))
            errors = _errors(fitted.of_standardised(inputs), targets[rows]).flatten(1).div_(len(rows))
            gradient = whitening.gradient(inputs, errors).addcmul_(weights, decay)
            rate = 0.1 * (1 + math.cos(math.pi * step / steps)) / 2
            weights.sub_(velocity.mul_(0.9).addcmul_(gradient, pace), alpha=rate)
            bias.sub_(bias_velocity.mul_(0.9).add_(errors.sum(0), alpha=10), alpha=rate)
            advance(1)
    return fitted


def _drawn(vectors: Tensor, rows: Tensor, generator: torch.Generator) -> Tensor:
    if vectors.ndim == 2:
        return vectors[rows]
    return vectors[rows, torch.randint(vectors.shape[1], rows.shape, generator=generator)]


def _errors(logits: Tensor, targets: Tensor) -> Tensor:
    """The loss's gradient with respect to the logits [images, penalties, classes], which it may overwrite."""
    if targets.ndim == 2:
        return (logits.sigmoid() - targets[:, None]) * (targets[:, None] >= 0)
    # Without the floor, the least likely classes get denormal numbers, which a CPU multiplies slowly.
    errors = logits.sub_(logits.amax(-1, keepdim=True)).clamp_(min=-30).exp_()
    errors /= errors.sum(-1, keepdim=True)
    errors[torch.arange(len(targets)), :, targets] -= 1
    return errors
