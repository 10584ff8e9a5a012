"""Building blocks that heads and constraints share."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssltk.hardware import distributed
from ssltk.hardware.devices import may_read, to_channels_last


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
    """A copy of a module whose parameters trail the original's. The momentum rises along a cosine to `final_momentum`.

    The copy has no dropout or stochastic depth. Its BatchNorm uses each batch's statistics if the original's does.
    """

    def __init__(self, module: nn.Module, momentum: float, final_momentum: float = 1.0) -> None:
        super().__init__()
        self.module = copy.deepcopy(module).requires_grad_(False)
        self.momentum, self.final_momentum = momentum, final_momentum
        for part in self.module.modules():
            if _is_noisy(part):
                part.training = False

    def forward(self, *inputs: Tensor) -> Any:
        return self.module(*inputs)

    @torch.no_grad()
    def follow(self, original: nn.Module, progress: Tensor | float) -> None:
        own: Any = list(self.module.parameters())
        theirs: Any = list(original.parameters())
        if not isinstance(progress, Tensor) or may_read(progress):
            torch._foreach_lerp_(own, theirs, self._share(math.cos(math.pi * float(progress))))
        else:
            gaps = torch._foreach_sub(theirs, own)
            torch._foreach_mul_(gaps, self._share(torch.cos(math.pi * progress)))
            torch._foreach_add_(own, gaps)

    def _share(self, cosine: Any) -> Any:
        """1 - momentum: how much of the gap a step closes."""
        return 1 - self.final_momentum + (self.final_momentum - self.momentum) * (1 + cosine) / 2


def _is_noisy(part: nn.Module) -> bool:
    """Not all parts go into eval mode, since some then cache what they compute from their weights, as LeViT's do."""
    name = type(part).__name__
    calls_dropout = hasattr(part, "drop_rate") or hasattr(part, "attn_drop")
    return "Drop" in name or name == "StochasticDepth" or (calls_dropout and not hasattr(part, "attention_bias_cache"))


class Frozen(nn.Module):
    """A teacher. It follows its owner to the device, stays in eval mode, and is in no optimiser or checkpoint."""

    module: Any

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        to_channels_last(module)
        vars(self)["module"] = module.eval().requires_grad_(False)  # Not as a child, which torch would find.

    def forward(self, *inputs: Any) -> Any:
        return self.module(*inputs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Frozen":
        self.module._apply(fn)
        return self


@contextmanager
def keeping_modes(model: nn.Module) -> Iterator[None]:
    """Afterwards each part trains only if it did before, which `model.train()` would not respect."""
    modes = {name: part.training for name, part in model.named_modules()}
    try:
        yield
    finally:
        for name, part in model.named_modules():
            part.training = modes.get(name, part.training)


def spread(vectors: Tensor) -> Tensor:
    """The mean deviation of unit vectors' dimensions, times sqrt(dim): 1 on a full sphere, 0 if collapsed."""
    return F.normalize(vectors.float()).std(0, correction=0).mean() * math.sqrt(vectors.shape[1])
