"""Smooth random images, on which a component is tried before any real one is read."""

import torch
from torch import nn

from ssltk.contracts.batch import Batch


def synthetic_batch(
    count: int, canvas: int, domain_count: int, class_count: int = 1, seed: int = 0, channels: int = 3
) -> Batch:
    generator = torch.Generator().manual_seed(seed)
    coarse = torch.rand(count, channels, 4, 4, generator=generator)
    pixels = (255 * nn.functional.interpolate(coarse, canvas, mode="bilinear")).byte()
    rows = torch.arange(count)
    domains = rows % domain_count if domain_count else torch.full((count,), -1)
    return Batch(pixels, torch.ones(count), rows // 2 % class_count, domains)
