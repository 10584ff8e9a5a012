"""Even out the features' variances with one linear layer, which takes the place of a timm model's classifier."""

from typing import Any

import torch
from torch import Tensor, nn

DESCRIPTION = "The head is no classifier: it whitens the features. Exported by ssltk."
"""Kept in timm's config, so that it travels wherever the weights do."""
Affine = tuple[Tensor, Tensor]
"""A linear layer's weight and bias."""


def half_whitening(features: Tensor) -> Affine:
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


def has_last_layer(model: Any) -> bool:
    """Of a model that was built without its classifier, so that any layer in that place is a whitening."""
    return any(list(head.parameters()) for head in _heads(model))


@torch.no_grad()
def set_whitening(model: Any, layer: Affine | None) -> bool:
    """Put the layer, or nothing, in place of a model's classifier. False if it has no place for one linear layer."""
    if layer is None:
        model.reset_classifier(0)
        model.pretrained_cfg.pop("description", None)
        return True
    weight, bias = layer
    model.reset_classifier(len(bias))
    for head in _heads(model):
        if not isinstance(head, nn.Linear | nn.Conv2d) or head.bias is None or head.weight.numel() != weight.numel():
            return False
        head.weight.copy_(weight.reshape(head.weight.shape))
        head.bias.copy_(bias)
    model.pretrained_cfg["description"] = DESCRIPTION
    return True


def _heads(model: Any) -> tuple[nn.Module, ...]:
    """A distilled model averages two."""
    classifier = model.get_classifier()
    return classifier if isinstance(classifier, tuple) else (classifier,)
