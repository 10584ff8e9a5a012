"""Any model of timm or transformers, or any module, as an encoder."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast

import safetensors.torch
import torch
from pydantic import Field, PositiveInt
from timm.data import resolve_model_data_config
from torch import Tensor, nn

from ssltk.contracts.context import Context
from ssltk.contracts.encoder import WEIGHTS, Encoder, FramingName, no_patches
from ssltk.encoders import frozen_stages
from ssltk.encoders.export import read_framing
from ssltk.encoders.hidden_patches import Masking, check_divides, patch_side
from ssltk.encoders.model_names import find_model, source_of
from ssltk.encoders.modules import TICKET, ModuleSource, module_of
from ssltk.encoders.stages import LayerReader
from ssltk.encoders.timm_models import ModelSource
from ssltk.encoders.transformers_models import TransformersSource
from ssltk.encoders.whitening import Affine, has_last_layer, set_whitening
from ssltk.errors import UserError
from ssltk.recipe.model_folders import LOCAL, weights_folder


class TimmEncoder(Encoder):
    """A timm `model`, built with `args`. Its layers are "patches", timm's feature stages, and the modules in `layers`.

    `model` is timm's name for it, a repository of the Hub, or a folder. `pretrained` is on by default when that names
    weights, as a folder, hf-hub: or a tag such as resnet18.a1_in1k does. `size` is the side at which it is scored and
    exported: by default the first view's, and "best" is the one that its weights suit. `crop_pct` is the share of the
    shorter side that evaluation keeps: by default a pretrained model's own, and otherwise all of it. `framing` is
    "centre" for that crop, "whole" to stretch the image instead, or "auto" to stretch one over twice as long as wide.
    It is by default a folder's own, and otherwise "auto".

    `freeze` names the last layer that does not train, or the share of the stages, and true stands for half of them.
    `freeze_norm` keeps BatchNorm's statistics as they are. Both are on by default for a pretrained model. Each stage
    learns at `layer_decay` times the rate of the next. `whiten` ends the export in a linear layer that evens out the
    features' variances over the training images. `checkpointing` recomputes activations to save their memory.
    """

    replayable = True
    mean: Tensor
    deviation: Tensor

    def __init__(
        self,
        context: Context,
        *,
        model: str = "resnet18",
        pretrained: bool | None = None,
        args: dict[str, Any] = {},  # noqa: B006 - never changed
        layers: tuple[str, ...] = (),
        size: PositiveInt | Literal["best"] | None = None,
        crop_pct: Annotated[float, Field(gt=0, le=1)] | None = None,
        framing: FramingName | None = None,
        freeze: bool | Annotated[float, Field(ge=0, lt=1)] | str | None = None,
        freeze_norm: bool | None = None,
        layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0,
        whiten: bool = False,
        checkpointing: bool = False,
    ) -> None:
        super().__init__()
        self.source = source = source_of(model)
        self.pretrained = source.names_weights if pretrained is None else pretrained
        self.size = source.best_size if size == "best" else size or context.size or source.best_size
        self.channels, self.args, self.layers, self.layer_decay = context.channels, args, layers, layer_decay
        folder = weights_folder(source.name) if self.pretrained and not isinstance(source, ModuleSource) else None
        self.framing = framing or (folder and read_framing(folder)) or "auto"
        self.freeze_norm = self.pretrained if freeze_norm is None else freeze_norm
        height, width = source.config["input_size"][1:]
        self.frame = (height, width) if height != width and self.size == source.best_size else None
        other_sizes = context.any_size or height != width or any(side != self.size for side in context.views.values())
        self.model: Any = source.create(self.pretrained, args, self.size, self.channels, other_sizes)
        self._set_preprocessing(crop_pct)
        self.reader = LayerReader(self.model, layers, is_stock=isinstance(source, ModelSource))
        self.masking: Masking | None = None
        if not context.settled and (patch := patch_side(self.model)):
            for name, side in context.views.items():
                check_divides(patch, side, f"the view {name} has")
            check_divides(patch, self.size, "encoder.size is" if size else "views.size is")
        self._explore(context.views, checkpointing)

        freeze = self.pretrained if freeze is None else freeze
        if freeze:
            frozen_stages.freeze_through(self.model, self.reader.stages, freeze)
        if not isinstance(freeze, str):
            for parameter in self._refitted_stem():
                parameter.requires_grad_(True)
        self.train()

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        return self.reader(self._normalised(pixels))

    def forward_masked(self, pixels: Tensor, mask: Tensor, keep: int | None) -> dict[str, Tensor]:
        if self.masking is None or self.patch_size is None:
            raise no_patches(self.source.architecture)
        height, width = pixels.shape[-2:]
        for side in (height, width):
            check_divides(self.patch_size, side, "hides patches of a view of")
        shape = [len(pixels), (height // self.patch_size) * (width // self.patch_size)]
        if list(mask.shape) != shape or mask.dtype != torch.bool:
            raise UserError(f"gives a mask of {mask.dtype} {list(mask.shape)}. It must be bool, of the shape {shape}.")
        with self.masking.hiding(mask, keep):
            return self(pixels)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.model.modules():
            if self.freeze_norm and isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
        return self

    def parameter_groups(self) -> list[dict[str, Any]]:
        if self.layer_decay == 1:
            return []
        above = frozen_stages.stages_above(self.model, self.reader.stages) | dict.fromkeys(self._refitted_stem(), 0)
        return [{"params": [parameter], "lr_scale": self.layer_decay**count} for parameter, count in above.items()]

    def no_weight_decay(self) -> set[str]:
        exempt = self.model.no_weight_decay() if hasattr(self.model, "no_weight_decay") else set()
        # Some models list whole names, and others a part of the name that each block repeats.
        return {f"model.{name}" for name, _ in self.model.named_parameters() if any(part in name for part in exempt)}

    def start(self) -> Encoder:
        """A ViT's positions were resampled to `size`, so for another size it is built again from its source."""
        source = self.source
        if not self.pretrained or isinstance(source, ModuleSource) or self.size == source.best_size:
            return self
        options: dict[str, Any] = {"model": source, "args": self.args, "layers": self.layers}
        with torch.random.fork_rng(devices=[]):
            start = type(self)(Context(channels=self.channels, settled=True), pretrained=True, **options)
        start.extras, start.framing = self.extras, self.framing
        return start

    @property
    def is_whitened(self) -> bool:
        return not isinstance(self.source, ModuleSource) and has_last_layer(self.model)

    def ending_in(self, whitening: Affine | None) -> Self | None:
        """A copy with that whitening in place of its own, or with none. None if the model has no place for it."""
        if isinstance(self.source, ModuleSource):
            return None
        other = copy.deepcopy(self)
        with torch.random.fork_rng(devices=[]):
            has_place = set_whitening(other.model, whitening)
        return other.to(self.mean.device).eval() if has_place else None

    @classmethod
    def view_size(cls, options: dict[str, Any], image_side: int | None, device: torch.device) -> int:
        """Whole patches, and a pretrained model's own size if it takes no other."""
        source = source_of(options["model"])
        pretrained = source.names_weights if options["pretrained"] is None else options["pretrained"]
        if pretrained and image_side:  # Its filters expect more pixels than small images have.
            image_side = max(2 * image_side, 96)
        side = super().view_size(options, image_side, device)
        if isinstance(source, ModuleSource) and not source.config.get("fixed_input_size"):
            return side
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            model = source.create(False, options["args"], source.best_size, source.channels, other_sizes=True).eval()
            patch = patch_side(model) or 1
            side = min(max(round(side / patch), 1) * patch, source.best_size)
            try:
                model(torch.zeros(1, source.channels, side, side))
            except (RuntimeError, AssertionError, ValueError, IndexError):
                return source.best_size
        return side

    def export(self, folder: Path) -> None:
        framing = {"crop_pct": self.crop_pct, "crop_mode": self.crop_mode, "interpolation": self.interpolation}
        shape = self.channels, *(self.frame or (self.size, self.size))
        self.source.export(self.model, folder, {"input_size": shape, **framing, **self.normalisation})

    @classmethod
    def load(cls, folder: Path, context: Context, options: dict[str, Any]) -> Self:
        context, layers = replace(context, views={}), tuple(options.get("layers", ()))
        if (folder / TICKET).exists():
            module: Any = module_of(folder, options.get("model"))
            module = found if isinstance(found := source_of(module), ModuleSource) else ModuleSource(module)
            pretrained, crop_pct = options.get("pretrained"), options.get("crop_pct")
            encoder = cls(context, model=module, pretrained=pretrained, layers=layers, crop_pct=crop_pct, freeze=False)
            encoder.model.load_state_dict(safetensors.torch.load_file(folder / WEIGHTS))
            return encoder
        source = find_model(f"{LOCAL}{folder}")
        own_size = max(source.config["input_size"][1:])
        size = context.size or own_size
        context = replace(context, size=size, channels=source.channels, settled=size == own_size)
        return cls(context, model=cast(str, source), layers=layers, freeze=False)

    def snippet(self, folder: Path) -> list[str]:
        return self.source.snippet(self.model, folder)

    def _set_preprocessing(self, crop_pct: float | None) -> None:
        config = resolve_model_data_config(self.model) if isinstance(self.source, ModelSource) else self.source.config
        self.crop_pct = crop_pct or (config["crop_pct"] if self.pretrained else 1.0)
        self.crop_mode = config["crop_mode"] if self.pretrained else "center"
        self.interpolation = config["interpolation"]
        self.normalisation: dict[str, tuple[float, ...]] = {}
        for key, buffer in (("mean", "mean"), ("std", "deviation")):
            values = tuple(config[key])
            if len(values) != self.channels:  # A band lies in [0, 1] as a colour does, so it gets their average.
                values = (sum(values) / len(values),) * self.channels
            self.normalisation[key] = values
            self.register_buffer(buffer, torch.tensor(values)[:, None, None], persistent=False)
        self.border = self.normalisation["mean"]

    def _normalised(self, pixels: Tensor) -> Tensor:
        return ((pixels - self.mean) / self.deviation).contiguous(memory_format=torch.channels_last)

    def _refitted_stem(self) -> list[nn.Parameter]:
        """Fitted to other channels, the first convolution only repeats the colours' filters, and has to learn."""
        if not self.pretrained or isinstance(self.source, ModuleSource) or self.source.channels == self.channels:
            return []
        names = self.model.pretrained_cfg.get("first_conv") or ()
        stems = [self.model.get_submodule(name) for name in ([names] if isinstance(names, str) else names)]
        return [parameter for stem in stems for parameter in stem.parameters()]

    @torch.no_grad()
    def _explore(self, views: Mapping[str, int], checkpointing: bool) -> None:
        """Run the model, since what it declares about its sizes, stages and patches is often not what it does."""
        self.eval()
        fix = "ssltk also shows it squares, so a model must take those." if self.frame else "Change views.size."
        images, layers = self._try(self.size, f"images of {self.size} px", fix)
        for side, name in {side: name for name, side in views.items() if side != self.size}.items():
            fix = "If it takes one size only, give all views that size, or choose a CNN or a plain vision transformer."
            self._try(side, f"the view {name}, of {side} px", fix)
        self.reader.prefer_intermediates(images, layers)
        if checkpointing:
            self._enable_checkpointing(images, set(layers))
        patch = patch_side(self.model)
        if patch and "patches" in layers and layers["patches"].shape[1] == (self.size // patch) ** 2:
            self.patch_size, self.masking = patch, Masking(self.model)

    def _try(self, side: int, what: str, fix: str) -> tuple[Tensor, dict[str, Tensor]]:
        pixels = torch.rand(1, self.channels, side, side, generator=torch.Generator().manual_seed(0), device="cpu")
        images = self._normalised(pixels.to(self.mean.device))
        try:
            return images, self.reader(images)
        except (RuntimeError, AssertionError, ValueError, IndexError) as error:
            if "channels" in str(error):
                what, fix = f"images of {self.channels} channels", "Choose its bands with data.channels."
            raise UserError(f"{self.source.architecture} cannot take {what} ({error}). {fix}") from None

    def _enable_checkpointing(self, images: Tensor, layers: set[str]) -> None:
        name = self.source.architecture
        try:
            self.model.set_grad_checkpointing(True)
        except (AttributeError, AssertionError, NotImplementedError):
            raise UserError(f"{name} does not support checkpointing. Remove the option.") from None
        if lost := layers - self.reader(images).keys():
            raise UserError(f"with checkpointing, {name} cannot give the layer '{min(lost)}'. Remove the option.")
        self.replayable = False  # torch saves the random state for the second pass, which a recording forbids.


class TransformersEncoder(TimmEncoder):
    """An image encoder of Hugging Face transformers, by its repository or folder. `args` change its config.

    Its processor gives the size, the crop and the normalisation. Its features are its pooled output, or else its class
    token. The other options are those of the encoder timm, which hands such a `model` over to the same code.
    """

    def __init__(self, context: Context, *, model: str = "facebook/dinov2-small", **options: Any) -> None:
        source: Any = source_of(model)
        if not isinstance(source, TransformersSource):
            raise UserError(f'{source.architecture} is no model of transformers. Set encoder.name = "timm".')
        super().__init__(context, model=cast(str, source), **options)
