"""Layers among a timm model's arguments, such as mlp_layer = "timm.layers.SwiGLUPacked", as names that JSON can hold.

Only the layers of timm and of torch have names, so a config.json cannot make any other code run.
"""

import json
from functools import cache, partial
from typing import Any

import timm.layers
from torch import nn


def with_names(args: dict[str, Any]) -> dict[str, Any] | None:
    """None if an argument is neither plain nor a layer with a name."""
    names = {repr(layer): name for name, layer in _layers().items()}  # A copy of a partial is equal only as text.
    named = {key: names.get(repr(value), value) if callable(value) else value for key, value in args.items()}
    try:
        json.dumps(named)
    except (TypeError, ValueError):
        return None
    return named


def named_layers(args: dict[str, Any]) -> dict[str, Any]:
    """Those of the arguments that name a layer, each with the layer itself."""
    return {key: _layers()[value] for key, value in args.items() if isinstance(value, str) and value in _layers()}


@cache
def _layers() -> dict[str, Any]:
    found = {f"{home.__name__}.{name}": value for home in (timm.layers, nn) for name, value in vars(home).items()}
    classes = {name: value.func if isinstance(value, partial) else value for name, value in found.items()}
    return {name: found[name] for name, cls in classes.items() if isinstance(cls, type) and issubclass(cls, nn.Module)}
