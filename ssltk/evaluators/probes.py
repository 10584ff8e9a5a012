"""Linear probes on cached features. A whole grid of L2 penalties trains at once, as one wide layer."""

import math
from collections.abc import Callable, Sequence

import torch
from einops import rearrange
from torch import Tensor

from ssltk.contracts.evaluator import Features

PENALTIES = (1.0, 1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
BATCH, FEWEST_STEPS = 1024, 300
MOST_WHITENED = 4096

Targets = Callable[[Features], Tensor]
"""Class indices [images] for a softmax, or label sets [images, classes] for a sigmoid each."""


def probe(
    train: Features,
    queries: Tensor,
    targets: Targets,
    classes: int,
    epochs: int,
    merit: Callable[[Tensor, Tensor], float],
) -> tuple[Tensor, float]:
    """Choose the penalty on a tenth of `train`, fit again on all of it, and return the queries' logits with it."""
    fitting, held = train.split()
    grid = _fit(fitting, targets(fitting), classes, PENALTIES, epochs)(held.vectors)
    merits = [merit(logits, targets(held)) for logits in grid]
    penalty = PENALTIES[merits.index(max(merits))] if len(held) >= 20 else 1e-2
    return _fit(train, targets(train), classes, [penalty], epochs)(queries)[0], penalty


def accuracy(logits: Tensor, labels: Tensor, top: int = 1) -> float:
    return (logits.topk(min(top, logits.shape[1])).indices == labels[:, None]).any(1).double().mean().item()


def _fit(
    train: Features, targets: Tensor, classes: int, penalties: Sequence[float], epochs: int
) -> Callable[[Tensor], Tensor]:
    """Minimise the mean loss + penalty / 2 |W|² on standardised features, by preconditioned SGD with momentum."""
    deviation, mean = torch.std_mean(train.vectors, dim=0, correction=0)
    deviation = deviation.clamp(min=max(1e-3 * deviation.mean().item(), 1e-12))
    generator = torch.Generator().manual_seed(0)
    some = torch.randperm(len(train), generator=generator)[:20_000]
    axes, variances = _principal_axes((train.vectors[some] - mean) / deviation)
    decay = torch.tensor(penalties).repeat_interleave(classes)
    # Along each principal axis the step is the inverse of a bound on the curvature, so all axes converge alike.
    pace = 1 / (0.1 * variances[:, None] + decay + 1e-5)
    weights, bias = torch.zeros(len(mean), len(decay)), torch.zeros(len(decay))
    velocity, bias_velocity = torch.zeros_like(weights), torch.zeros_like(bias)

    steps = max(epochs * math.ceil(len(train) / BATCH), FEWEST_STEPS)
    order: list[Tensor] = []
    for step in range(steps):
        order = order or list(torch.randperm(len(train), generator=generator).chunk(math.ceil(len(train) / BATCH)))
        rows = order.pop()
        inputs = _drawn(train, rows, generator).sub_(mean).div_(deviation)
        logits = rearrange(torch.addmm(bias, inputs, weights), "b (g c) -> b g c", c=classes)
        errors = rearrange(_errors(logits, targets[rows]), "b g c -> b (g c)") / len(rows)
        gradient = (inputs.T @ errors).addcmul_(weights, decay)
        direction = gradient * pace if axes is None else axes @ (axes.T @ gradient).mul_(pace)
        rate = 0.1 * (1 + math.cos(math.pi * step / steps)) / 2
        weights.sub_(velocity.mul_(0.9).add_(direction), alpha=rate)
        bias.sub_(bias_velocity.mul_(0.9).add_(errors.sum(0), alpha=10), alpha=rate)

    def logits_of(vectors: Tensor) -> Tensor:
        return rearrange(torch.addmm(bias, (vectors - mean) / deviation, weights), "b (g c) -> g b c", c=classes)

    return logits_of


def _principal_axes(inputs: Tensor) -> tuple[Tensor | None, Tensor]:
    """Very wide features are not rotated: every axis gets the largest variance, which is the safe step for all."""
    if inputs.shape[1] > MOST_WHITENED:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            largest = torch.svd_lowrank(inputs, q=4)[1][0] ** 2 / len(inputs)
        return None, largest.expand(inputs.shape[1])
    variances, axes = torch.linalg.eigh((inputs.T @ inputs / len(inputs)).double())
    return axes.float(), variances.float().clamp(min=0)


def _drawn(train: Features, rows: Tensor, generator: torch.Generator) -> Tensor:
    if train.augmented is None:
        return train.vectors[rows]
    return train.augmented[rows, torch.randint(train.augmented.shape[1], rows.shape, generator=generator)]


def _errors(logits: Tensor, targets: Tensor) -> Tensor:
    """The loss's gradient with respect to the logits."""
    if targets.ndim == 2:
        return (logits.sigmoid() - targets[:, None]) * (targets[:, None] >= 0)
    errors = logits.clamp(min=logits.amax(-1, keepdim=True) - 30).softmax(-1)
    errors[torch.arange(len(targets)), :, targets] -= 1
    return errors
