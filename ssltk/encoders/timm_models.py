"""Find, create and export a timm model, and turn the failures into messages."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import timm
import torch
from timm.models import (
    get_deprecated_models,
    get_model_args,
    get_pretrained_cfg,
    is_model,
    is_model_pretrained,
    split_model_name_tag,
)
from timm.models._hub import load_model_config_from_hf, load_model_config_from_path, save_config_for_hf
from torch import nn

import ssltk.models  # noqa: F401 - registers the two architectures that timm lacks
from ssltk import console, files
from ssltk.contracts.encoder import WEIGHTS, plain_weights
from ssltk.encoders.layer_names import named_layers, with_names
from ssltk.encoders.modules import structure
from ssltk.encoders.whitening import has_whitening
from ssltk.encoders.whole_weights import check_whole, loading_whole
from ssltk.errors import UserError, unknown
from ssltk.recipe.model_folders import LOCAL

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
        side = max(self.config["input_size"][1:])
        return 224 if side == 518 and "dinov2" in self.architecture else side

    @property
    def built_for_one_size(self) -> bool:
        """Such a model must be told its size, and any other must not be."""
        usual = getattr(get_pretrained_cfg(self.architecture), "fixed_input_size", False)
        return usual or self.config.get("fixed_input_size", False)

    def create(self, pretrained: bool, args: dict[str, Any], size: int, channels: int, other_sizes: bool) -> nn.Module:
        """The model without its classifier. With `other_sizes`, it takes more sizes than `size` if it can."""
        if pretrained:
            if self.module is None and ":" not in self.name and not is_model_pretrained(self.name):
                raise UserError(f"timm has no pretrained weights for {self.name}.")
            check_channels(self.name, self.channels, channels)
        fitted: dict[str, Any] = {"num_classes": self.config["num_classes"] if has_whitening(self.config) else 0}
        if channels != self.channels:
            fitted["in_chans"] = channels
        height, width = self.config["input_size"][1:]
        if self.built_for_one_size:  # As it loads positions for another size, timm takes the stored grid for a square.
            fitted["img_size"] = size if height == width else (height, width)
        if "dynamic_img_size" in self.stored_args:
            fitted["dynamic_img_size"] = False
        with _explained(self.name, args), console.quiet("timm"):
            model: Any = None
            if other_sizes and self.built_for_one_size:
                with suppress(TypeError):  # It takes one size only, and whoever tries another is told so.
                    model = self._create(pretrained, fitted | {"dynamic_img_size": True} | args)
            if model is None:
                model = self._create(pretrained, fitted | args)
            if height != width and size != self.best_size and hasattr(model, "set_input_size"):
                model.set_input_size(img_size=(size, size))
        return model

    def export(self, model: nn.Module, folder: Path, data_config: dict[str, Any]) -> None:
        safetensors.torch.save_file(plain_weights(model), folder / WEIGHTS)
        args = with_names(get_model_args(model))
        save_config_for_hf(model, str(folder / "config.json"), model_args=args, data_config=data_config)

    def snippet(self, model: nn.Module, folder: Path) -> list[str]:
        args = with_names(get_model_args(model)) or {}
        layers = "".join(f", {key}={args[key]}" for key in named_layers(args))
        imports = "timm" + ", torch" * bool(layers) + ", ssltk.models" * self.architecture.startswith("ssltk_")
        location = f"{LOCAL}{folder.as_posix()}"
        return [f"import {imports}", f"model = timm.create_model({location!r}, pretrained=True{layers}).eval()"]

    def _create(self, pretrained: bool, args: dict[str, Any]) -> nn.Module:
        args = self.stored_args | args if self.module is not None else args
        args = args | named_layers(self.stored_args | args)
        classifying: dict[str, Any] = args | {"num_classes": 1}
        any_patch = "patch_size" in args or ":" not in self.name  # It is asked for, or the weights are timm's own.
        with loading_whole(self.name, lambda: timm.create_model(self.name, **classifying), any_patch):
            if self.module is None:
                return timm.create_model(self.name, pretrained=pretrained, **args)
            config = self.config | {"state_dict": self.module.state_dict(), "source": "", "custom_load": False}
            return timm.create_model(self.architecture, True, config, **args)


def find_timm_model(name: str) -> ModelSource:
    """From timm's name for a model, or a folder or a repository after its prefix."""
    if ":" not in name:
        name = _current_name(name)
        return ModelSource(name, _checked_architecture(name), vars(get_pretrained_cfg(name)).copy())
    read = load_model_config_from_path if name.startswith(LOCAL) else load_model_config_from_hf
    with _explained(name, {}):
        config, architecture, args = read(name.partition(":")[2])
    architecture = _checked_architecture(_current_name(architecture))
    return ModelSource(name, architecture, {"input_size": (3, 224, 224)} | config, args)


def find_stock_model(module: nn.Module) -> ModelSource | None:
    """A module as timm's own, if timm made it, a config can describe it, and nobody has changed its structure since."""
    config = dict(getattr(module, "pretrained_cfg", {}))
    if not is_model(architecture := config.get("architecture", "")):
        return None
    args = get_model_args(module)
    if with_names(args) is None:
        return None
    if "img_size" in args:
        config["input_size"] = (config["input_size"][0], *args["img_size"])
    config["input_size"] = (args.get("in_chans", 3), *config["input_size"][1:])
    config["num_classes"] = module.num_classes
    source = ModelSource(architecture, architecture, config, args)
    with torch.random.fork_rng(devices=[]):
        stock = timm.create_model(architecture, **args)
    classifiers = config.get("classifier") or ()
    return replace(source, module=module) if structure(stock, classifiers) == structure(module, classifiers) else None


def is_export_of_format_1(folder: Path) -> bool:
    """It holds only the model's own files, as a download may. Its config also says that ssltk took the classifier."""
    held = {file.name for file in folder.glob("[!.]*")}
    if held != {"config.json", WEIGHTS}:
        return held == {WEIGHTS}
    args = files.read_json(folder / "config.json", 1).get("model_args") or {}
    return args.get("num_classes") == 0 and args.get("in_chans") == 3


def check_channels(name: str, trained: int, given: int) -> None:
    if trained not in (given, 1, 3):
        raise UserError(
            f"{name} was trained on {trained} channels, and these images have {given}. "
            "Choose the same bands with data.channels, or start from a model of RGB images, which suits any number."
        )


def unreachable(name: str, repository: str, error: Exception) -> str:
    return (
        f"cannot load {name} ({type(error).__name__}). Check the name and the connection to huggingface.co, and for a "
        f"gated model run `hf auth login`. With no network, run `hf download {repository} --local-dir DIR` elsewhere, "
        "and give DIR as the model."
    )


def _current_name(name: str) -> str:
    """Before version 0.8, a name such as tf_efficientnet_b0_ns included its weights."""
    return get_deprecated_models().get(name) or name


def _checked_architecture(name: str) -> str:
    architecture, tag = split_model_name_tag(name)
    if not is_model(architecture) or architecture in get_deprecated_models():
        raise UserError(unknown("timm model", architecture, timm.list_models()))
    if tag and name not in (tagged := timm.list_models(f"{architecture}.*", include_tags=True)):
        raise UserError(unknown("pretrained tag", name, tagged))
    return architecture


@contextmanager
def _explained(name: str, args: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (TypeError, AssertionError) as error:
        raise UserError(f"timm cannot build {name} with the args {args}: {error}") from None
    except Exception as error:  # The hub's client has its own family of errors, as has each format of weights.
        check_whole(name, other=re.findall(r"size mismatch for (\S+):", str(error)))
        if name.startswith(LOCAL):
            first_line = str(error).strip().partition("\n")[0]
            raise UserError(f"cannot load {name} ({type(error).__name__}: {first_line}).") from None
        repository = name.partition(":")[2] or getattr(get_pretrained_cfg(name), "hf_hub_id", None) or f"timm/{name}"
        raise UserError(unreachable(name, repository, error)) from None
