"""Even out the features' variances with one linear layer, which takes the place of a timm model's classifier."""

from typing import Any

import torch
from torch import Tensor, nn

DESCRIPTION = "The head is no classifier: it whitens the features. Exported by ssltk."
"""Kept in timm's config, so that it travels wherever the weights do."""


def half_whitening(features: Tensor) -> tuple[Tensor, Tensor]:
    """The weight and bias of x -> C^(-1/4) (x - mean), scaled to a mean variance of 1. `features` is [images, dim].

    A few directions hold most of a pretrained model's variance, and decide every distance. Whitening fully, with
    C^(-1/2), would raise noise to their level. C is shrunk towards the identity, the more so the fewer the images.
    """
    features = features.cpu().double()
    count, dim = features.shape
    variances, axes = torch.linalg.eigh(torch.cov(features.T, correction=0).reshape(dim, dim))
    variances = variances.clamp(min=0)
    if count < 2 or not variances.sum() > 0:
        return torch.eye(dim), torch.zeros(dim)
    gains = (variances + variances.mean() * dim / count) ** -0.25
    gains /= (variances * gains**2).mean().sqrt()
    weight = axes * gains @ axes.T
    return weight.float(), (-weight @ features.mean(0)).float()


def has_whitening(config: dict[str, Any]) -> bool:
    return config.get("description") == DESCRIPTION


@torch.no_grad()
def add_whitening(model: Any, features: Tensor) -> bool:
    """Give a model with no classifier the whitening of `features`. False if it has no place for one linear layer."""
    weight, bias = half_whitening(features)
    model.reset_classifier(len(bias))
    classifier = model.get_classifier()
    for head in classifier if isinstance(classifier, tuple) else [classifier]:  # A distilled model averages two.
        if not isinstance(head, nn.Linear | nn.Conv2d) or head.bias is None or head.weight.numel() != weight.numel():
            return False
        head.weight.copy_(weight.reshape(head.weight.shape))
        head.bias.copy_(bias)
    model.pretrained_cfg["description"] = DESCRIPTION
    return True
