"""Find the shapes of an encoder's layers."""

import torch
from torch import Tensor

from ssltk.contracts.encoder import Encoder
from ssltk.errors import OptionError


def measure_layers(encoder: Encoder, size: int, channels: int = 3) -> dict[str, tuple[int, ...]]:
    """Shapes come from a forward pass, because what models declare is often not their output's width."""
    training, pixels = encoder.training, torch.zeros(2, channels, size, size, device=next(encoder.parameters()).device)
    try:
        return {name: tuple(value.shape[1:]) for name, value in checked_layers(encoder.eval(), pixels).items()}
    finally:
        encoder.train(training)


@torch.no_grad()
def checked_layers(encoder: Encoder, pixels: Tensor) -> dict[str, Tensor]:
    try:
        layers = encoder(pixels)
    except (RuntimeError, AssertionError) as error:
        if not type(encoder).__module__.startswith("ssltk.") or isinstance(error, torch.OutOfMemoryError):
            raise
        size = " x ".join(map(str, dict.fromkeys(pixels.shape[-2:])))
        raise OptionError("encoder", f"it cannot take images of {size} px ({error}). Change views.size.") from None
    if not isinstance(layers, dict) or getattr(layers.get("features"), "ndim", 0) != 2:
        raise OptionError("encoder", f'{type(encoder).__name__} must return a dict with "features" [batch, dim].')
    return layers
