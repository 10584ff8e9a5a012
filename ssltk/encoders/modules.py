"""What has to be assumed of an nn.Module that is no stock timm model."""

import copy
from collections.abc import Mapping
from typing import Any

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from ssltk.errors import UserError


def copy_of(module: Any, args: dict[str, Any]) -> nn.Module:
    """Training leaves the caller's module as it was."""
    if args:
        raise UserError("args are for a model that timm builds, and this one is built already. Remove them.")
    if not any(True for _ in module.parameters()):
        raise UserError(f"{type(module).__name__} has no parameters, so it cannot be an encoder.")
    return copy.deepcopy(module).cpu().float()


def data_config(module: nn.Module) -> dict[str, Any]:
    """A module gets pixels from 0 to 1, but timm's and torchvision's models expect them normalised."""
    config = {"input_size": (224,), "crop_pct": 1.0, "crop_mode": "center", "interpolation": "bicubic"}
    if type(module).__module__.startswith("torchvision.models"):
        return config | {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}
    return config | {"mean": (0.0,), "std": (1.0,)} | getattr(module, "pretrained_cfg", {})


def best_size(module: Any) -> int:
    return data_config(module)["input_size"][-1]


def stages_of(module: nn.Module) -> list[str]:
    """Its direct parts that hold weights."""
    parts = [name for name, part in module.named_children() if any(True for _ in part.parameters())]
    return [name for name in parts if name not in ("features", "patches")]


def as_features(output: Any) -> Tensor:
    """[batch, dim]: a map or a row of tokens is averaged. Of several outputs, "features" or the pooled one is taken."""
    if isinstance(output, Mapping):
        output = next(
            (output[key] for key in ("features", "pooler_output", "last_hidden_state") if key in output), None
        )
    if not isinstance(output, Tensor) or output.ndim not in (2, 3, 4):
        raise UserError(
            "the module must return [batch, dim], [batch, tokens, dim], [batch, dim, height, width], "
            'or a dict with "features".'
        )
    if output.ndim == 2:
        return output
    return output.mean(1) if output.ndim == 3 else output.mean((2, 3))
