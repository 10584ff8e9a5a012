"""Any timm model as an encoder."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

import safetensors.torch
import torch
from einops import rearrange
from pydantic import Field
from timm.data import resolve_model_data_config
from timm.models._hub import save_config_for_hf
from torch import Tensor, nn

from ssltk.contracts.context import Context, no_such_layer
from ssltk.contracts.encoder import WEIGHTS, Encoder, plain_weights
from ssltk.encoders.creation import create_model
from ssltk.errors import UserError


class TimmEncoder(Encoder):
    """Any timm `model`, built with `args`. Its named layers are timm's feature stages, and the modules in `layers`.

    `freeze` names the last layer that does not train, and true stands for the first half of the stages. `freeze_norm`
    keeps BatchNorm's statistics as they are. Both are on by default for a `pretrained` model. `crop_pct` is the share
    of the shorter side that evaluation keeps: by default a pretrained model's own, and otherwise all of it.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(
        self,
        context: Context,
        *,
        model: str = "resnet18",
        pretrained: bool = False,
        args: dict[str, Any] = {},  # noqa: B006 - never changed
        layers: tuple[str, ...] = (),
        freeze: bool | str | None = None,
        freeze_norm: bool | None = None,
        crop_pct: Annotated[float, Field(gt=0, le=1)] | None = None,
    ) -> None:
        super().__init__()
        self.model: Any = create_model(model, pretrained, args, set(context.views.values()), context.size)
        self.pretrained, self.freeze_norm = pretrained, pretrained if freeze_norm is None else freeze_norm
        config = resolve_model_data_config(self.model)
        self.size = context.size or config["input_size"][-1]
        self.crop_pct = crop_pct or (config["crop_pct"] if pretrained else 1.0)
        self.crop_mode, self.interpolation = config["crop_mode"] if pretrained else "center", config["interpolation"]
        self.normalisation = {"mean": tuple(config["mean"]), "std": tuple(config["std"])}
        for name, values in zip(("mean", "deviation"), self.normalisation.values(), strict=True):
            self.register_buffer(name, rearrange(torch.tensor(values), "c -> c 1 1"), persistent=False)

        modules = dict(self.model.named_modules())
        stages = [info["module"] for info in getattr(self.model, "feature_info", []) if info.get("module") in modules]
        self._tapped: dict[str, Tensor] | None = None
        for name in dict.fromkeys([*stages, *layers]):
            if name not in modules:
                raise no_such_layer(name, {name: None for name in modules if name})
            modules[name].register_forward_hook(partial(self._tap, name, name not in stages))
        freeze = pretrained if freeze is None else freeze
        if freeze and (stages or isinstance(freeze, str)):
            self._freeze_through(stages[(len(stages) - 1) // 2] if freeze is True else str(freeze), modules, stages)
        self.train()

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        layers: dict[str, Tensor] = {}
        self._tapped = layers
        features = self.model(((pixels - self.mean) / self.deviation).contiguous(memory_format=torch.channels_last))
        self._tapped = None
        return {**layers, "features": features}

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.model.modules():
            if self.freeze_norm and isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
        return self

    def export(self, folder: Path) -> None:
        framing = {"crop_pct": self.crop_pct, "crop_mode": self.crop_mode, "interpolation": self.interpolation}
        data_config = {"input_size": (3, self.size, self.size), **framing, **self.normalisation}
        safetensors.torch.save_file(plain_weights(self.model), folder / WEIGHTS)
        save_config_for_hf(self.model, str(folder / "config.json"), data_config=data_config)

    @classmethod
    def load(cls, folder: Path, context: Context, options: dict[str, Any]) -> Self:
        layers = tuple(options.get("layers", ()))
        return cls(context, model=f"local-dir:{folder}", pretrained=True, layers=layers, freeze=False)

    def snippet(self, folder: Path) -> list[str]:
        own = self.model.pretrained_cfg["architecture"].startswith("ssltk_")
        location = f"local-dir:{folder.as_posix()}"
        return [
            "import timm" + ", ssltk.models" * own,
            f"model = timm.create_model({location!r}, pretrained=True).eval()",
        ]

    def _tap(self, name: str, copy: bool, module: nn.Module, inputs: Any, output: Any) -> None:
        if self._tapped is not None and isinstance(output, Tensor):
            if output.ndim == 4 and getattr(self.model, "output_fmt", "NCHW") == "NHWC":
                output = rearrange(output, "b h w c -> b c h w")
            # Within a stage, an in-place activation may follow and overwrite it.
            self._tapped[name] = output.clone() if copy else output

    def _freeze_through(self, last: str, modules: dict[str, nn.Module], stages: list[str]) -> None:
        if last not in modules:
            raise UserError(f"freeze: {no_such_layer(last, dict.fromkeys(stages))}")
        names = list(modules)
        for name in names[: names.index(last)]:
            for parameter in modules[name].parameters(recurse=False):
                parameter.requires_grad_(False)
        modules[last].requires_grad_(False)
