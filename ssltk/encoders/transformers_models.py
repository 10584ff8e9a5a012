"""Find, create and export a model of Hugging Face transformers, with the library's code and never a repository's."""

import copy
import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn

from ssltk import console, files
from ssltk.contracts.encoder import plain_weights
from ssltk.encoders.backbone import Backbone
from ssltk.encoders.modules import ModuleSource, structure
from ssltk.encoders.processors import PROCESSOR, as_processor, config_of
from ssltk.encoders.timm_models import HUB, check_channels, unreachable
from ssltk.encoders.whole_weights import check_whole
from ssltk.errors import UserError, unknown
from ssltk.recipe.model_folders import LOCAL

WHITENING = "whitening.safetensors"
"""Beside the weights, since no model of the library has a place for the layer."""
CLASSIFIERS = ("classifier.", "cls_classifier.", "distillation_classifier.")


@dataclass(frozen=True)
class TransformersSource:
    """It stands where a `ModelSource` does."""

    name: str
    """A folder after local-dir:, a repository after hf-hub:, or a module's class."""
    settings: Any
    """The library's config."""
    config: dict[str, Any]
    """Its image processor, in timm's terms."""
    module: Any = None
    """Holds the weights, where they come from Python."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @property
    def architecture(self) -> str:
        return self.settings.model_type

    @property
    def names_weights(self) -> bool:
        return self.module is None

    @property
    def channels(self) -> int:
        return self.config["input_size"][0]

    @property
    def best_size(self) -> int:
        return max(self.config["input_size"][1:])

    def create(self, pretrained: bool, args: dict[str, Any], size: int, channels: int, other_sizes: bool) -> Backbone:
        """`args` change its config. It takes whichever sizes it can, and need not be told."""
        if pretrained:
            check_channels(self.name, self.channels, channels)
        if self.module is not None:
            if args:
                raise UserError("args are for a model that ssltk builds, and this one is built already. Remove them.")
            return Backbone(_encoder_of(copy.deepcopy(self.module).cpu().float()), self.config, channels)
        settings = copy.deepcopy(self.settings)
        changed = getattr(settings, "vision_config", settings)
        for key, value in args.items():
            if key not in changed.to_dict():
                raise UserError(f"args: {unknown('setting', key, changed.to_dict())}")
            setattr(changed, key, value)
        with _library(self.name) as transformers:
            if pretrained:
                network = self._loaded(transformers, settings)
            else:
                network = transformers.AutoModel.from_config(changed, trust_remote_code=False, dtype=torch.float32)
            backbone = Backbone(network, self.config, channels)
            whitening = Path(self.name.removeprefix(LOCAL)) / WHITENING
            if pretrained and self.name.startswith(LOCAL) and whitening.exists():
                weights = safetensors.torch.load_file(whitening)
                backbone.reset_classifier(len(weights["bias"]))
                backbone.head.load_state_dict(weights)
        return backbone

    def export(self, model: Backbone, folder: Path, data_config: dict[str, Any]) -> None:
        with _quiet():
            model.network.save_pretrained(folder, state_dict=plain_weights(model.network), max_shard_size="1000GB")
        files.write_json(folder / PROCESSOR, as_processor(data_config))
        if whitening := plain_weights(model.head):
            safetensors.torch.save_file(whitening, folder / WHITENING)

    def snippet(self, model: Any, folder: Path) -> list[str]:
        no_pooler = "pooler" in vars(model.network) and not hasattr(model.network.config, "use_head")
        options = ", add_pooling_layer=False" if no_pooler else ""
        lines = [
            "import transformers",
            f"processor = transformers.AutoImageProcessor.from_pretrained({folder.as_posix()!r})",
            f"model = transformers.AutoModel.from_pretrained({folder.as_posix()!r}{options})",
        ]
        if (folder / WHITENING).exists():
            lines[0] = "import safetensors.torch, transformers"
            use = "torch.nn.functional.linear(features, **whitening)"
            lines.append(f"whitening = safetensors.torch.load_file({(folder / WHITENING).as_posix()!r})  # For {use}")
        return lines

    def _loaded(self, transformers: Any, settings: Any) -> Any:
        """As the class that stored it, so that every tensor has a place, and then without that class's heads."""
        stored_as: Any = getattr(transformers, next(iter(settings.architectures or ()), ""), None)
        if getattr(stored_as, "config_class", None) is not type(settings) or stored_as.__name__.endswith("Backbone"):
            stored_as = transformers.AutoModel
        location, options = _location(self.name)
        options |= {"config": settings, "dtype": torch.float32, "weights_only": True}
        whole, keys = stored_as.from_pretrained(
            location, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
        network = _encoder_of(whole)
        prefix = next(f"{name}.".lstrip(".") for name, part in whole.named_modules() if part is network)
        missing = {key.removeprefix(prefix) for key in keys["missing_keys"] if key.startswith(prefix)}
        if _has_dense_pooler(network) and missing >= (pooler := {"pooler.dense.weight", "pooler.dense.bias"}):
            network.pooler, missing = None, missing - pooler
        check_whole(
            self.name,
            (key for key in missing if not key.endswith("num_batches_tracked")),
            (key for key in keys["unexpected_keys"] if not key.startswith(CLASSIFIERS) and "mask_token" not in key),
            (key for key, *_ in keys["mismatched_keys"] if key.startswith(prefix)),
        )
        return network


def find_transformers_model(name: str, config: dict[str, Any]) -> TransformersSource:
    """`config` is its config.json."""
    if config.get("auto_map"):
        raise UserError(
            f"{name} comes with code of its own, and ssltk never runs remote code. "
            "If you trust it, load the model in Python, and pass the module."
        )
    if config.get("quantization_config"):
        raise UserError(f"{name} is quantised. Give the model in its full precision.")
    if not find_spec("transformers"):
        raise UserError(f"{name} is a model of transformers, which is not installed. Install ssltk[transformers].")
    location, options = _location(name)
    with _library(name) as transformers:
        if config["model_type"] not in transformers.CONFIG_MAPPING:
            raise UserError(f"{name} is a '{config['model_type']}', which this transformers lacks. Upgrade it.")
        settings = transformers.AutoConfig.from_pretrained(location, **options)
        seeing = getattr(settings, "vision_config", settings)
        if settings.is_encoder_decoder or not hasattr(seeing, "num_channels"):
            raise UserError(f"{name} is a '{settings.model_type}', which is no image encoder.")
        # A config may name a repository of kernels in these, which the library would fetch and run.
        settings._attn_implementation = settings._experts_implementation = None
        seeing._attn_implementation = seeing._experts_implementation = None
        if name.startswith(LOCAL) and not any(Path(location).glob("*processor_config.json")):
            raise UserError(
                f"{location} has no {PROCESSOR}, which says how the model's images are normalised. "
                "Save its image processor there too, with save_pretrained."
            )
        processor = transformers.AutoImageProcessor.from_pretrained(location, **options)
        return TransformersSource(name, settings, config_of(processor, seeing.num_channels, name))


def source_of_module(module: Any) -> TransformersSource | ModuleSource | None:
    """None unless it is a model of transformers. One that the library could not rebuild is exported as any module."""
    transformers = sys.modules.get("transformers")
    if transformers is None or not isinstance(module, transformers.PreTrainedModel):
        return None
    name, settings = type(module).__name__, module.config
    config = _config_of_module(transformers, module)
    if type(module).__module__.startswith("transformers.models."):
        with torch.device("meta"), _quiet():
            stock = type(module)(copy.deepcopy(settings))
        if structure(_encoder_of(stock), "pooler") == structure(_encoder_of(module), "pooler"):
            source = TransformersSource(name, settings, config, module)
            if _has_dense_pooler(module) and any("For" in stored for stored in settings.architectures or ()):
                source = replace(source, module=copy.deepcopy(module))
                source.module.pooler = None  # A classifier stores none, so AutoModel has drawn it at random.
            return source
    return ModuleSource(module, config)


def _config_of_module(transformers: Any, module: Any) -> dict[str, Any]:
    """That of the processor where it was loaded from. One that was made from a config has ImageNet's normalisation."""
    seeing = getattr(module.config, "vision_config", module.config)
    channels, origin = getattr(seeing, "num_channels", 3), module.config.name_or_path
    if origin:
        try:
            with _quiet():
                processor = transformers.AutoImageProcessor.from_pretrained(origin, trust_remote_code=False)
        except (OSError, ValueError):
            raise UserError(
                f"cannot read the image processor of {origin}, which says how the model's images are normalised. Save "
                "it there, or wrap the model in an nn.Module that takes pixels from 0 to 1."
            ) from None
        return config_of(processor, channels, origin)
    side = getattr(seeing, "image_size", 224)
    shape = (side, side) if isinstance(side, int) else side
    framing = {"input_size": (channels, *shape), "crop_pct": 1.0, "crop_mode": "center", "interpolation": "bicubic"}
    return framing | {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}


def _encoder_of(model: Any) -> Any:
    """Without a classifier or a decoder, and without the other tower of a model of images and text."""
    inner = getattr(model, "vision_model", None) or model.base_model
    return inner if "pixel_values" in inspect.signature(inner.forward).parameters else model


def _has_dense_pooler(network: nn.Module) -> bool:
    """ViT's, which most checkpoints leave out. Their features are the class token."""
    return hasattr(getattr(network, "pooler", None), "dense")


def _location(name: str) -> tuple[str, dict[str, Any]]:
    if name.startswith(LOCAL):
        return os.path.abspath(name.removeprefix(LOCAL)), {"trust_remote_code": False}
    repository, _, revision = name.removeprefix(HUB).partition("@")
    return repository, {"revision": revision or "main", "trust_remote_code": False}


@contextmanager
def _library(name: str) -> Iterator[Any]:
    """transformers, with its failures as messages."""
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")  # It would ask the Hub to convert a repository.
    import transformers

    try:
        with _quiet():
            yield transformers
    except UserError:
        raise
    except Exception as error:  # The Hub's client has its own family of errors, as has each format of weights.
        if isinstance(error, OSError) and name.startswith(HUB):
            raise UserError(unreachable(name, name.removeprefix(HUB), error)) from None
        first_line = str(error).strip().partition("\n")[0]
        raise UserError(f"cannot load {name} ({type(error).__name__}: {first_line}).") from None


@contextmanager
def _quiet() -> Iterator[None]:
    from transformers.utils import logging

    usual = logging.set_tqdm_hook(lambda factory, args, options: factory(*args, **options | {"disable": True}))
    try:
        with console.quiet("transformers"):
            yield
    finally:
        logging.set_tqdm_hook(usual)
