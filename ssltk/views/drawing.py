"""The random draws that augmentations share."""

from typing import Annotated

import torch
from einops import rearrange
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


def per_image(values: Tensor) -> Tensor:
    return rearrange(values, "b -> b 1 1 1")


def where_applied(applied: Tensor, changed: Tensor, pixels: Tensor) -> Tensor:
    # A blend with weights 0 and 1 is exact, and on a CPU several times faster than torch.where.
    return torch.lerp(pixels, changed, per_image(applied).to(pixels.dtype))
