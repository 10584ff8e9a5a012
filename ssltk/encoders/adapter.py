"""Any timm model as an encoder."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import safetensors.torch
import torch
from pydantic import Field, PositiveInt
from timm.data import resolve_model_data_config
from timm.models._hub import save_config_for_hf
from torch import Tensor, nn

from ssltk.contracts.context import Context
from ssltk.contracts.encoder import WEIGHTS, Encoder, no_patches, plain_weights
from ssltk.encoders import modules, tuning
from ssltk.encoders.creation import LOCAL, ModelSource, find_model, find_stock_model
from ssltk.encoders.masking import Masking, check_divides, patch_side
from ssltk.encoders.taps import Taps, as_patches, intermediates, stages_of
from ssltk.errors import UserError


class TimmEncoder(Encoder):
    """A timm `model`, built with `args`. Its layers are "patches", timm's feature stages, and the modules in `layers`.

    `model` is timm's name for it, or the folder of a run or an export. `pretrained` is on by default when that names
    weights, as a folder, hf-hub: or a tag such as resnet18.a1_in1k does. `size` is the side at which it is scored and
    exported: by default the first view's, and "best" is the one that its weights suit. `crop_pct` is the share of the
    shorter side that evaluation keeps: by default a pretrained model's own, and otherwise all of it.

    `freeze` names the last layer that does not train, or the share of the stages, and true stands for half of them.
    `freeze_norm` keeps BatchNorm's statistics as they are. Both are on by default for a pretrained model. Each stage
    learns at `layer_decay` times the rate of the next. `checkpointing` recomputes activations to save their memory.
    `whole_patches` refuses a size that a transformer's patches do not divide, of which it would ignore a part.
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
        freeze: bool | Annotated[float, Field(ge=0, lt=1)] | str | None = None,
        freeze_norm: bool | None = None,
        layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0,
        checkpointing: bool = False,
        whole_patches: bool = True,
    ) -> None:
        super().__init__()
        source = _source_of(model)
        self.pretrained = bool(source and source.names_weights) if pretrained is None else pretrained
        best_size = source.best_size if source else modules.best_size(model)
        self.size = best_size if size == "best" else size or context.size or best_size
        self.channels, self.layer_decay = context.channels, layer_decay
        self.freeze_norm = self.pretrained if freeze_norm is None else freeze_norm
        self.model: Any
        if source:
            other_sizes = bool(set(context.views.values()) - {self.size})
            self.model = source.create(self.pretrained, args, self.size, self.channels, other_sizes)
        else:
            self.model = modules.copy_of(model, args)
        self.is_timms = source is not None
        self.name = source.architecture if source else type(model).__name__
        self._set_preprocessing(crop_pct)

        self.stages = stages_of(self.model) if source else modules.stages_of(self.model)
        self.stage_taps = Taps(self.model, self.stages, copy=not source)
        self.inner_taps = Taps(self.model, [name for name in layers if name not in self.stages], copy=True)
        self.reads_intermediates = False
        self.order: list[str] = []
        self.masking: Masking | None = None
        if (patch := patch_side(self.model)) and whole_patches:
            sides = {f"the view {name} has": side for name, side in context.views.items()}
            for what, side in (sides | {"it is scored at": self.size}).items():
                check_divides(patch, side, what)
        self._explore(context.views, checkpointing)

        freeze = self.pretrained if freeze is None else freeze
        if freeze:
            tuning.freeze_through(self.model, self.stages, freeze)
        self.new_stem = self.pretrained and source is not None and source.channels != self.channels
        if not isinstance(freeze, str):
            for stem in self._new_stems():
                stem.requires_grad_(True)
        # A ViT's positions were resampled to `size`, so its start is built again from the source.
        self._start = {"model": model, "args": args, "layers": layers} if self.size != best_size and source else None
        self.train()

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        images = ((pixels - self.mean) / self.deviation).contiguous(memory_format=torch.channels_last)
        layers: dict[str, Tensor] = {}
        self.stage_taps.found = self.inner_taps.found = layers
        if self.reads_intermediates:
            final, outputs = intermediates(self.model, images)
            layers.update(zip(self.stages, outputs, strict=True))
        else:
            final = self.model.forward_features(images) if self.is_timms else self.model(images)
        features = self.model.forward_head(final) if self.is_timms else modules.as_features(final)
        self.stage_taps.found = self.inner_taps.found = None
        has_patches = isinstance(final, Tensor) and final.ndim in (3, 4)
        patches = {"patches": as_patches(self.model, final)} if has_patches else {}
        return {**patches, **{name: layers[name] for name in self.order or layers}, "features": features}

    def forward_masked(self, pixels: Tensor, mask: Tensor, keep: int | None) -> dict[str, Tensor]:
        if self.masking is None or self.patch_size is None:
            raise no_patches(self.name)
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
        above = tuning.stages_above(self.model, self.stages)
        above |= {parameter: 0 for stem in self._new_stems() for parameter in stem.parameters()}
        return [{"params": [parameter], "lr_scale": self.layer_decay**count} for parameter, count in above.items()]

    def no_weight_decay(self) -> set[str]:
        exempt = self.model.no_weight_decay() if hasattr(self.model, "no_weight_decay") else set()
        # Some models list whole names, and others a part of the name that each block repeats.
        return {f"model.{name}" for name, _ in self.model.named_parameters() if any(part in name for part in exempt)}

    def start(self) -> Encoder:
        if not self.pretrained or self._start is None:
            return self
        with torch.random.fork_rng(devices=[]):
            start = type(self)(Context(channels=self.channels), pretrained=True, whole_patches=False, **self._start)
        start.extras = self.extras
        return start

    def export(self, folder: Path) -> None:
        safetensors.torch.save_file(plain_weights(self.model), folder / WEIGHTS)
        if self.is_timms:
            framing = {"crop_pct": self.crop_pct, "crop_mode": self.crop_mode, "interpolation": self.interpolation}
            data_config = {"input_size": (self.channels, self.size, self.size), **framing, **self.normalisation}
            save_config_for_hf(self.model, str(folder / "config.json"), data_config=data_config)

    @classmethod
    def load(cls, folder: Path, context: Context, options: dict[str, Any]) -> Self:
        """An export is loaded as it was trained, whatever its patches divide. Another size has to be whole."""
        layers = tuple(options.get("layers", ()))
        if not (folder / "config.json").exists():
            return cls._load_into_module(folder, context, options)
        source = find_model(f"{LOCAL}{folder}")
        size = context.size or source.config["input_size"][-1]
        context = replace(context, size=size, views={}, channels=source.channels)
        other_size = size != source.config["input_size"][-1]
        return cls(context, model=source.name, layers=layers, freeze=False, whole_patches=other_size)

    @classmethod
    def _load_into_module(cls, folder: Path, context: Context, options: dict[str, Any]) -> Self:
        if not isinstance(options.get("model"), nn.Module):
            raise UserError(
                f"{folder} holds the weights of an nn.Module, whose code it cannot hold. In Python, load them with "
                f"module.load_state_dict(safetensors.torch.load_file({str(folder / WEIGHTS)!r})), and pass the module."
            )
        encoder = cls(replace(context, views={}), **options | {"size": context.size or None})
        encoder.model.load_state_dict(safetensors.torch.load_file(folder / WEIGHTS))
        return encoder

    def snippet(self, folder: Path) -> list[str]:
        if not self.is_timms:
            return [*super().snippet(folder), "module.load_state_dict(weights)"]
        location = f"{LOCAL}{folder.as_posix()}"
        return [
            "import timm, ssltk.models" if self.name.startswith("ssltk_") else "import timm",
            f"model = timm.create_model({location!r}, pretrained=True).eval()",
        ]

    def _set_preprocessing(self, crop_pct: float | None) -> None:
        config = resolve_model_data_config(self.model) if self.is_timms else modules.data_config(self.model)
        self.crop_pct = crop_pct or (config["crop_pct"] if self.pretrained else 1.0)
        self.crop_mode = config["crop_mode"] if self.pretrained else "center"
        self.interpolation = config["interpolation"]
        self.normalisation: dict[str, tuple[float, ...]] = {}
        for key, buffer in (("mean", "mean"), ("std", "deviation")):
            values = tuple(config[key])
            if len(values) != self.channels:  # Each band lies in [0, 1] as a colour does, and gets the colours' mean.
                values = (sum(values) / len(values),) * self.channels
            self.normalisation[key] = values
            self.register_buffer(buffer, torch.tensor(values)[:, None, None], persistent=False)

    def _new_stems(self) -> list[nn.Module]:
        """Convolutions that timm fitted to other channels. They only repeat the colours' filters, and must learn."""
        names = (self.model.pretrained_cfg.get("first_conv") or ()) if self.new_stem else ()
        return [self.model.get_submodule(name) for name in ([names] if isinstance(names, str) else names)]

    @torch.no_grad()
    def _explore(self, views: Any, checkpointing: bool) -> None:
        """Run the model, since what it declares about its sizes, stages and patches is often not what it does."""
        self.eval()
        pixels = self._probe(self.size)
        expected = self._tried(pixels, f"images of {self.size} px", "Change views.size.")
        for side, name in {side: name for name, side in views.items() if side != self.size}.items():
            fix = "If it takes one size only, give all views that size, or choose a CNN or a plain vision transformer."
            self._tried(self._probe(side), f"the view {name}, of {side} px", fix)
        order = [name for name in expected if name not in ("patches", "features")]

        # Unlike hooks, forward_intermediates works under checkpointing. In some models it reads other places.
        self.reads_intermediates = self.is_timms and hasattr(self.model, "forward_intermediates")
        if self.reads_intermediates and self._gives(pixels, expected):
            self.stage_taps.remove()
        else:
            self.reads_intermediates = False
        if checkpointing:
            self._enable_checkpointing(pixels, expected)
        self.order = order

        patch = patch_side(self.model)
        if patch and "patches" in expected and expected["patches"].shape[1] == (self.size // patch) ** 2:
            self.patch_size, self.masking = patch, Masking(self.model)

    def _enable_checkpointing(self, pixels: Tensor, expected: dict[str, Tensor]) -> None:
        try:
            self.model.set_grad_checkpointing(True)
        except (AttributeError, AssertionError, NotImplementedError):
            raise UserError(f"checkpointing: {self.name} does not support it. Remove the option.") from None
        if lost := expected.keys() - self(pixels).keys():
            raise UserError(
                f"checkpointing: with it {self.name} cannot give the layer '{min(lost)}'. Remove the option."
            )
        self.replayable = False  # torch saves the random state for the second pass, which a recording forbids.

    def _probe(self, side: int) -> Tensor:
        pixels = torch.rand(1, self.channels, side, side, generator=torch.Generator().manual_seed(0), device="cpu")
        return pixels.to(self.mean.device)

    def _tried(self, pixels: Tensor, what: str, fix: str) -> dict[str, Tensor]:
        try:
            return self(pixels)
        except (RuntimeError, AssertionError, ValueError, IndexError) as error:
            if "channels" in str(error) and not self.is_timms:
                fix = f"The images have {self.channels} channels."
            raise UserError(f"{self.name} cannot take {what} ({error}). {fix}") from None

    def _gives(self, pixels: Tensor, expected: dict[str, Tensor]) -> bool:
        try:
            found = self(pixels)
        except (RuntimeError, AssertionError, ValueError, TypeError):
            return False
        return not pixels.is_meta and found.keys() == expected.keys() and all(map(_same, *_paired(found, expected)))


def _paired(found: dict[str, Tensor], expected: dict[str, Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    return [found[name] for name in expected], list(expected.values())


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a - b).norm() <= 1e-4 * b.norm())


def _source_of(model: str | nn.Module) -> ModelSource | None:
    return find_stock_model(model) if isinstance(model, nn.Module) else find_model(model)
