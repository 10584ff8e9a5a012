"""The random draws that augmentations share."""

from typing import Annotated

import torch
from pydantic import AfterValidator, PositiveFloat
from torch import Tensor


def _ascending(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError("the smaller number should come first")
    return pair


Interval = Annotated[tuple[PositiveFloat, PositiveFloat], AfterValidator(_ascending)]


def uniform(low: float, high: float, *shape: int, generator: torch.Generator) -> Tensor:
    return torch.empty(shape).uniform_(low, high, generator=generator)


def coin(p: float, count: int, generator: torch.Generator) -> Tensor:
    """1 with probability p, and otherwise 0."""
    return (torch.rand(count, generator=generator) < p).long()
