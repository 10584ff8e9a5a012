"""Find what a model's name stands for, create it with timm, and turn the failures into messages."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import timm
import torch
from timm.models import get_model_args, get_pretrained_cfg, is_model, is_model_pretrained, split_model_name_tag
from timm.models._hub import load_model_config_from_hf, load_model_config_from_path
from torch import nn

import ssltk.models  # noqa: F401 - registers the two architectures that timm lacks
from ssltk import console
from ssltk.encoders.whitening import has_whitening
from ssltk.errors import UserError, unknown
from ssltk.recipe.model_folders import LOCAL, weights_folder
from ssltk.runs import RunFolder

HUB = "hf-hub:"


@dataclass(frozen=True)
class ModelSource:
    """A timm model that has been found and not yet built."""

    name: str
    """As `timm.create_model` takes it."""
    architecture: str
    config: dict[str, Any]
    """timm's `pretrained_cfg`."""
    stored_args: dict[str, Any] = field(default_factory=dict)
    """The arguments that its weights were made with."""
    module: nn.Module | None = None
    """Holds the weights, where they come from Python."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @property
    def names_weights(self) -> bool:
        return self.name != self.architecture

    @property
    def channels(self) -> int:
        return self.config["input_size"][0]

    @property
    def best_size(self) -> int:
        # DINOv2 was trained at 224 px but for a last few steps, and its published scores are at that size.
        side = self.config["input_size"][-1]
        return 224 if side == 518 and "dinov2" in self.architecture else side

    @property
    def built_for_one_size(self) -> bool:
        """Such a model must be told its size, and any other must not be."""
        usual = getattr(get_pretrained_cfg(self.architecture), "fixed_input_size", False)
        return usual or self.config.get("fixed_input_size", False)

    def create(self, pretrained: bool, args: dict[str, Any], size: int, channels: int, other_sizes: bool) -> nn.Module:
        """The model without its classifier. With `other_sizes`, it takes more sizes than `size` if it can."""
        if pretrained:
            self._check_weights(channels)
        fitted: dict[str, Any] = {"num_classes": self.config["num_classes"] if has_whitening(self.config) else 0}
        if channels != self.channels:
            fitted["in_chans"] = channels
        if self.built_for_one_size:
            fitted["img_size"] = size
        if "dynamic_img_size" in self.stored_args:
            fitted["dynamic_img_size"] = False
        with _explained(self.name, args), console.quiet("timm"):
            if other_sizes and self.built_for_one_size:
                try:
                    return self._create(pretrained, fitted | {"dynamic_img_size": True} | args)
                except TypeError:
                    pass  # It takes one size only, and whoever tries another is told so.
            return self._create(pretrained, fitted | args)

    def _create(self, pretrained: bool, args: dict[str, Any]) -> nn.Module:
        if self.module is None:
            return timm.create_model(self.name, pretrained=pretrained, **args)
        config = self.config | {"state_dict": self.module.state_dict(), "source": "", "custom_load": False}
        return timm.create_model(self.architecture, True, config, **self.stored_args | args)

    def _check_weights(self, channels: int) -> None:
        if self.module is None and ":" not in self.name and not is_model_pretrained(self.name):
            raise UserError(f"timm has no pretrained weights for {self.name}.")
        if self.channels not in (channels, 1, 3):
            raise UserError(
                f"{self.name} was trained on {self.channels} channels, and these images have {channels}. "
                "Choose the same bands with data.channels, or start from a model of RGB images, which suits any number."
            )


def find_model(name: str | os.PathLike[str]) -> ModelSource:
    """From timm's name for a model, or the folder of a run or of an export."""
    name = os.fspath(name)
    if folder := export_folder(name):
        if not (folder / "config.json").is_file():
            raise UserError(f"{folder} holds no timm model: it has no config.json.")
        name = f"{LOCAL}{folder}"
    if ":" not in name:
        architecture = _checked_architecture(name)
        return ModelSource(name, architecture, vars(get_pretrained_cfg(name)).copy())
    source, _, location = name.partition(":")
    if f"{source}:".replace("_", "-") not in (LOCAL, HUB):
        raise UserError(f"{name} is no model's name. Give timm's name for it, {HUB}OWNER/NAME, or a folder.")
    with _explained(name, {}):
        try:
            if folder:
                config, architecture, args = load_model_config_from_path(folder)
            else:
                config, architecture, args = load_model_config_from_hf(location)
        except KeyError:
            raise UserError(f"{name} is not in timm's format. {_timms_name(location)}") from None
    return ModelSource(name, _checked_architecture(architecture), {"input_size": (3, 224, 224)} | config, args)


def find_stock_model(module: nn.Module) -> ModelSource | None:
    """A module as timm's own, if timm made it and nobody has changed its structure since."""
    config = dict(getattr(module, "pretrained_cfg", {}))
    if not is_model(architecture := config.get("architecture", "")):
        return None
    args = get_model_args(module)
    if "img_size" in args:
        config["input_size"] = (config["input_size"][0], *args["img_size"])
    config["input_size"] = (args.get("in_chans", 3), *config["input_size"][1:])
    config["num_classes"] = module.num_classes
    source = ModelSource(architecture, architecture, config, args)
    with torch.random.fork_rng(devices=[]):
        stock = timm.create_model(architecture, **args)
    return replace(source, module=module) if _structure(stock, config) == _structure(module, config) else None


def export_folder(name: str) -> Path | None:
    """The folder with the weights, if `name` is a folder. timm's names come before folders that hold no model."""
    path = Path(os.path.expanduser(name.removeprefix(LOCAL)))
    if folder := weights_folder(name):
        if folder != path:
            RunFolder(path).read_results()  # Refuses a run that has not finished.
        return folder
    is_path = path.is_absolute() or (":" not in name and len(path.parts) > 1)
    if name.startswith(LOCAL) or is_path or (os.path.isdir(path) and not is_model(name)):
        hint = f" {_timms_name(name)}" if _FACEBOOK_DINOV2.fullmatch(name) else ""
        raise UserError(
            f"{path} is no run folder. Give a run folder, its encoder/ folder, or a timm model's name.{hint}"
        )
    return None


def _structure(module: nn.Module, config: dict[str, Any]) -> list[tuple[str, type, str]]:
    """Without the classifier, which is dropped anyway, and dropout's rates, which timm does not record."""
    classifiers = config.get("classifier") or ()
    return [
        (name, type(part), part.extra_repr())
        for name, part in module.named_modules()
        if name not in ((classifiers,) if isinstance(classifiers, str) else classifiers) and "drop" not in name
    ]


def _checked_architecture(name: str) -> str:
    architecture, tag = split_model_name_tag(name)
    if not is_model(architecture):
        raise UserError(unknown("timm model", architecture, timm.list_models()))
    if tag and name not in (tagged := timm.list_models(f"{architecture}.*", include_tags=True)):
        raise UserError(unknown("pretrained tag", name, tagged))
    return architecture


_FACEBOOK_DINOV2 = re.compile(r"facebook/dinov2-(with-registers-)?(small|base|large|giant)")


def _timms_name(repository: str) -> str:
    if match := _FACEBOOK_DINOV2.fullmatch(repository):
        return f"timm's name for it is vit_{match[2]}_patch14{'_reg4' if match[1] else ''}_dinov2.lvd142m."
    return "Look for timm's copy of it at huggingface.co/timm, or pass it from Python as an nn.Module."


@contextmanager
def _explained(name: str, args: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (TypeError, AssertionError) as error:
        raise UserError(f"timm cannot build {name} with the args {args}: {error}") from None
    except Exception as error:  # The hub's client has its own family of errors, as has each format of weights.
        first_line = str(error).strip().partition("\n")[0]
        if "state_dict" in first_line:
            raise UserError(
                f"the weights of {name} do not fit the model at this size and with these args. "
                "Remove what changes a layer's shape, or set pretrained = false."
            ) from None
        if name.startswith(LOCAL):
            raise UserError(f"cannot load {name} ({type(error).__name__}: {first_line}).") from None
        repository = name.partition(":")[2] or getattr(get_pretrained_cfg(name), "hf_hub_id", None) or f"timm/{name}"
        raise UserError(
            f"cannot load {name} ({type(error).__name__}). Check the name and the connection to huggingface.co. "
            f"With no network, run `hf download {repository} --local-dir DIR` elsewhere, and give DIR as the model."
        ) from None
