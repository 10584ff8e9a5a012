"""Create a timm model by name, and turn its failures into messages."""

import inspect
import logging
from typing import Any

import timm
import torch
from timm.models import get_pretrained_cfg, is_model, is_model_pretrained, split_model_name_tag
from torch import nn

import ssltk.models  # noqa: F401 - registers the two architectures that timm lacks
from ssltk.errors import UserError, unknown


def create_model(name: str, pretrained: bool, args: dict[str, Any], sizes: set[int], size: int) -> nn.Module:
    """A model with no classifier that takes each of `sizes`. Where the model is built for one size, that is `size`."""
    if ":" not in name:
        _check_name(name, pretrained)
    if not size or (":" not in name and not getattr(get_pretrained_cfg(name), "fixed_input_size", False)):
        return _create(name, pretrained, args)
    # ViTs must be told their size and ResNets must not be, and only the class itself knows what it accepts.
    with torch.random.fork_rng(devices=[]):
        bare: Any = _create(name, False, args)
    can_vary = "dynamic_img_size" in inspect.signature(type(bare).__init__).parameters
    fitted: dict[str, Any] = {"img_size": size} if can_vary or bare.pretrained_cfg.get("fixed_input_size") else {}
    if can_vary and sizes - {size}:
        fitted["dynamic_img_size"] = True
    return _create(name, pretrained, fitted | args)


def _check_name(name: str, pretrained: bool) -> None:
    architecture, tag = split_model_name_tag(name)
    if not is_model(architecture):
        raise UserError(unknown("timm model", architecture, timm.list_models()))
    tagged = timm.list_models(f"{architecture}.*", include_tags=True)
    if tag and name not in tagged:
        raise UserError(unknown("pretrained tag", name, tagged))
    if pretrained and not is_model_pretrained(name):
        raise UserError(f"timm has no pretrained weights for {name}.")


def _create(name: str, pretrained: bool, args: dict[str, Any]) -> nn.Module:
    logging.getLogger("timm").setLevel(logging.ERROR)
    try:
        return timm.create_model(name, pretrained=pretrained, **{"num_classes": 0, **args})
    except (TypeError, AssertionError) as error:
        raise UserError(f"timm cannot build {name} with the args {args}: {error}") from None
    except Exception as error:  # The hub's client has its own family of errors, as has each format of weights.
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        hint = " Check the connection to huggingface.co, or give local-dir:FOLDER." if pretrained else ""
        raise UserError(f"cannot load {name} ({reason}).{hint * (not name.startswith('local-dir:'))}") from None
