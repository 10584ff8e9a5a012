"""Find the shapes of an encoder's layers."""

import torch

from ssltk.contracts.encoder import Encoder
from ssltk.errors import OptionError


@torch.no_grad()
def measure_layers(encoder: Encoder, size: int, channels: int = 3) -> dict[str, tuple[int, ...]]:
    """Shapes come from a forward pass, because what models declare is often not their output's width."""
    training = encoder.training
    try:
        layers = encoder.eval()(torch.zeros(2, channels, size, size, device=next(encoder.parameters()).device))
    except (RuntimeError, AssertionError) as error:
        if not type(encoder).__module__.startswith("ssltk."):
            raise
        raise OptionError("encoder", f"it cannot take images of {size} px ({error}). Change views.size.") from None
    finally:
        encoder.train(training)
    if not isinstance(layers, dict) or getattr(layers.get("features"), "ndim", 0) != 2:
        raise OptionError("encoder", f'{type(encoder).__name__} must return a dict with "features" [batch, dim].')
    return {name: tuple(value.shape[1:]) for name, value in layers.items()}
