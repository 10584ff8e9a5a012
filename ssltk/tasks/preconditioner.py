"""Standardised features and their principal axes, along which a linear model converges evenly."""

import torch
from torch import Tensor

MOST_ROTATED, MOST_ROWS = 4096, 20_000


class Whitening:
    def __init__(self, vectors: Tensor) -> None:
        deviation, self.mean = torch.std_mean(vectors, dim=0, correction=0)
        self.deviation = deviation.clamp(min=max(1e-3 * deviation.mean().item(), 1e-12))
        some = torch.randperm(len(vectors), generator=torch.Generator().manual_seed(0))[:MOST_ROWS]
        self.axes, self.variances = _principal_axes(self.standardised(vectors[some]), len(some) == len(vectors))

    def standardised(self, vectors: Tensor) -> Tensor:
        return (vectors - self.mean).div_(self.deviation)

    def times(self, inputs: Tensor, weights: Tensor) -> Tensor:
        """Standardised inputs [images, dim], times weights that are given along the axes."""
        return inputs @ weights if self.axes is None else torch.linalg.multi_dot([inputs, self.axes, weights])

    def gradient(self, inputs: Tensor, errors: Tensor) -> Tensor:
        """Of those weights, from the gradient of their product."""
        return inputs.T @ errors if self.axes is None else torch.linalg.multi_dot([self.axes.T, inputs.T, errors])


def _principal_axes(inputs: Tensor, whole: bool) -> tuple[Tensor | None, Tensor]:
    """Very wide features are not rotated: every axis gets the largest variance, which is the safe step for all."""
    count, dim = inputs.shape
    if whole and count < min(dim, MOST_ROTATED):  # The best weights lie in the span of the images.
        _, singular, axes = torch.linalg.svd(inputs, full_matrices=False)
        return axes.T, singular**2 / count
    if dim > MOST_ROTATED:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            largest = torch.svd_lowrank(inputs, q=4)[1][0] ** 2 / count
        return None, largest.expand(dim)
    variances, axes = torch.linalg.eigh((inputs.T @ inputs / count).double())
    return axes.float(), variances.float().clamp(min=0)
