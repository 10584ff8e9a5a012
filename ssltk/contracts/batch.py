"""Images on their way from the data to the encoder."""

from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """One process's images, each stretched to the same square canvas."""

    pixels: Tensor
    """[batch, 3, canvas, canvas], uint8."""
    aspect: Tensor
    """[batch], on the CPU: each image's width over its height before it was stretched."""
    labels: Tensor
    """[batch]: an index into `Context.classes`, or -1."""
    domains: Tensor
    """[batch]: an index into `Context.domains`, or -1."""

    def __len__(self) -> int:
        return len(self.aspect)

    @classmethod
    def of(cls, pixels: Tensor) -> "Batch":
        """Square images with no labels or domains."""
        nothing = torch.full((len(pixels),), -1, device=pixels.device)
        return cls(pixels, torch.ones(len(pixels)), nothing, nothing)

    def take(self, rows: Tensor) -> "Batch":
        """The images at some indices, which are on the CPU."""
        there = rows.to(self.pixels.device, non_blocking=True)
        pixels = self.pixels.permute(0, 2, 3, 1).index_select(0, there).permute(0, 3, 1, 2)  # Whole rows, as stored.
        return Batch(pixels, self.aspect[rows], self.labels[there], self.domains[there])

    def to(self, device: torch.device) -> "Batch":
        pixels, labels, domains = (
            tensor.to(device, non_blocking=True) for tensor in (self.pixels, self.labels, self.domains)
        )
        return Batch(pixels, self.aspect, labels, domains)


@dataclass(frozen=True)
class View:
    """One transformed copy of a batch."""

    pixels: Tensor
    """[batch, 3, size, size], float32 from 0 to 1."""
    parameters: dict[str, Tensor] = field(default_factory=dict)
    """What was drawn for each image, under "<augmentation>.<parameter>"."""


@dataclass(frozen=True)
class Continuous:
    """A predictable parameter of shape [batch, size], with values of the order of 1."""

    size: int


@dataclass(frozen=True)
class Discrete:
    """A predictable parameter of shape [batch], holding integers below `size`."""

    size: int


Layout = dict[str, Continuous | Discrete]
