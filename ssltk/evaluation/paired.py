"""Compare two encoders on the same images."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ssltk.evaluation.measurement import Measurement

Interval = tuple[float, float]
Z = 1.96
# Across folds, two images that are each other's neighbour are right or wrong together, which can double the variance.
CROSS_VALIDATED_WIDTH = math.sqrt(2)


@dataclass(frozen=True)
class Comparison:
    difference: float
    interval: Interval | None
    """At 95%, or None if there are too few images for one."""
    outcome: str


def compare(ours: Measurement, theirs: Measurement) -> Comparison:
    widening = CROSS_VALIDATED_WIDTH if len(ours.folds) > 1 else 1.0
    interval: Interval | None
    if ours.per_image is not None and theirs.per_image is not None:
        interval = mean_interval(ours.per_image, theirs.per_image, widening, ours.groups)
    else:
        interval = sign_flip_interval(ours.by_block - theirs.by_block, widening)
    outcome = "unclear"
    if interval and not interval[0] <= 0 <= interval[1]:
        outcome = "better" if (interval[0] > 0) == ours.evaluator.higher_is_better else "worse"
    return Comparison(ours.headline - theirs.headline, interval, outcome)


def mean_interval(ours: Tensor, theirs: Tensor, widening: float = 1.0, groups: Tensor | None = None) -> Interval:
    """Of the mean difference, with one made-up group for each side, so that a few groups prove nothing.

    For the right and wrong answers of single images this is Bonett and Price's (2012) interval for paired proportions.
    """
    scored = (ours - theirs).isfinite()
    groups = (torch.arange(len(ours)) if groups is None else groups)[scored].unique(return_inverse=True)[1]
    sizes, sums = groups.bincount().double(), groups.bincount((ours - theirs)[scored]).double()
    largest = torch.cat([ours, theirs]).nan_to_num().abs().max().item() or 1.0
    made_up = sizes.new_full([2], sizes.mean().item() if len(sizes) else 1)
    sizes, sums = torch.cat([sizes, made_up]), torch.cat([sums, made_up * made_up.new_tensor([largest, -largest])])
    mean = (sums.sum() / sizes.sum()).item()
    margin = widening * Z * ((sums - mean * sizes).norm() / sizes.sum()).item()
    return max(mean - margin, -largest), min(mean + margin, largest)


def sign_flip_interval(differences: Tensor, widening: float = 1.0) -> Interval | None:
    """The differences that an exact sign-flip test would not reject. Its ends are means of subsets (Hartigan, 1969)."""
    differences = differences[differences.isfinite()].round(decimals=5)  # An evaluator may have worked in float32.
    count = len(differences)
    beyond = int(0.025 * 2**count)
    if not beyond:
        return None
    subsets = (torch.arange(1, 2**count)[:, None] >> torch.arange(count) & 1).double()
    means = (subsets @ differences / subsets.sum(1)).round(decimals=9).sort().values
    low, high = means[beyond - 1].item(), means[-beyond].item()
    more = (widening - 1) * (high - low) / 2
    return low - more, high + more
