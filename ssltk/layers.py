"""Building blocks that heads and constraints share."""

import copy
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssltk import distributed


def cosine_distance(a: Tensor, b: Tensor) -> Tensor:
    """D(a, b) for each row: the squared distance after L2-normalising both, which is 2 - 2 cos."""
    return 2 - 2 * (F.normalize(a.float(), dim=-1) * F.normalize(b.float(), dim=-1)).sum(-1)


class SharedBatchNorm(nn.BatchNorm1d):
    """BatchNorm over the rows of all processes. Unlike SyncBatchNorm, it also runs on CPUs."""

    def forward(self, rows: Tensor) -> Tensor:
        if not self.training or distributed.processes() == 1:
            return super().forward(rows)
        return super().forward(distributed.gather(rows.float()))[distributed.own_rows(len(rows))]


def mlp(
    widths: Sequence[int],
    *,
    batch_norm: bool = True,
    last: Literal["linear", "standardized"] = "linear",
    activation: type[nn.Module] = nn.ReLU,
) -> nn.Sequential:
    """Linear layers through `widths`. A "standardized" output ends in a BatchNorm with no parameters."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths[:-1]):
        layers.append(nn.Linear(inputs, outputs, bias=not batch_norm))
        layers += [SharedBatchNorm(outputs), activation()] if batch_norm else [activation()]
    layers.append(nn.Linear(widths[-2], widths[-1], bias=last == "linear"))
    if last == "standardized":
        layers.append(SharedBatchNorm(widths[-1], affine=False))
    return nn.Sequential(*layers)


class MovingAverage(nn.Module):
    """A copy of a module whose parameters trail the original's. The momentum rises to 1 along a cosine."""

    def __init__(self, module: nn.Module, momentum: float) -> None:
        super().__init__()
        self.module = copy.deepcopy(module).requires_grad_(False)
        self.momentum = momentum

    def forward(self, *inputs: Tensor) -> Any:
        return self.module(*inputs)

    @torch.no_grad()
    def follow(self, original: nn.Module, progress: Tensor | float) -> None:
        share = (1 - self.momentum) * (1 + math.cos(math.pi * float(progress))) / 2
        torch._foreach_lerp_(list(self.module.parameters()), list(original.parameters()), share)


def spread(vectors: Tensor) -> Tensor:
    """The mean deviation of unit vectors' dimensions, times sqrt(dim): 1 on a full sphere, 0 if collapsed."""
    return F.normalize(vectors.float()).std(0, correction=0).mean() * math.sqrt(vectors.shape[1])
