"""Run a model, and read its named layers on the way."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from ssltk.contracts.context import no_such_layer
from ssltk.encoders import modules
from ssltk.encoders.backbone import Backbone


class LayerReader:
    """Gives "patches", the model's stages, the modules named in `inner`, and "features". It begins with hooks."""

    def __init__(self, model: Any, inner: Sequence[str], is_stock: bool) -> None:
        named = dict(model.named_modules())
        if is_stock or isinstance(model, Backbone):
            self.stages = [x["module"] for x in getattr(model, "feature_info", []) if x.get("module") in named]
        else:
            self.stages = modules.stages_of(model)
        self.model, self.is_stock, self.uses_intermediates = model, is_stock, False
        self.channels_last = getattr(model, "output_fmt", "NCHW") == "NHWC"
        self.order: list[str] = []
        self.tapped: dict[str, Tensor] | None = None
        self.hooks = {}
        for name in dict.fromkeys([*self.stages, *inner]):
            if name not in named:
                raise no_such_layer(name, {name: None for name in named if name})
            # Anywhere but at the end of timm's stages, an in-place activation may follow and overwrite the output.
            copy = (not is_stock and not isinstance(model, Backbone)) or name not in self.stages
            self.hooks[name] = named[name].register_forward_hook(partial(self._tap, name, copy))

    def __call__(self, images: Tensor) -> dict[str, Tensor]:
        layers: dict[str, Tensor] = {}
        self.tapped = layers
        final: Any
        if self.uses_intermediates:
            final, outputs = self._intermediates(images)
            layers.update(zip(self.stages, outputs, strict=True))
        else:
            final = self.model.forward_features(images) if self.is_stock else self.model(images)
        features = modules.as_features(self._head(final) if self.is_stock else final)
        self.tapped = None
        patches = {"patches": self._patches(final)} if isinstance(final, Tensor) and final.ndim > 2 else {}
        if isinstance(self.model, Backbone):
            patches = {"patches": final["patches"]}
        in_order = {name: layers[name] for name in self.order or layers if name in layers}
        return {**patches, **in_order, "features": features}

    def prefer_intermediates(self, images: Tensor, expected: dict[str, Tensor]) -> None:
        """Change to timm's forward_intermediates, which works under checkpointing, if it gives what the hooks gave."""
        self.order = [name for name in expected if name in self.hooks]
        if not self.is_stock or not hasattr(self.model, "forward_intermediates") or images.is_meta:
            return
        self.uses_intermediates = True
        try:
            found = self(images)
            self.uses_intermediates = all(_same(found[name], layer) for name, layer in expected.items())
        except Exception:  # Its arguments and results differ among the families, and the hooks work for all.
            self.uses_intermediates = False
        if self.uses_intermediates:
            for name in dict.fromkeys(self.stages):
                self.hooks.pop(name).remove()

    def _intermediates(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        if not hasattr(self.model, "num_prefix_tokens"):
            return self.model.forward_intermediates(images)
        if not self.model.num_prefix_tokens:
            return self.model.forward_intermediates(images, output_fmt="NLC")
        final, outputs = self.model.forward_intermediates(images, output_fmt="NLC", return_prefix_tokens=True)
        return final, [torch.cat([prefix, patches], dim=1) for patches, prefix in outputs]

    def _head(self, final: Tensor) -> Tensor:
        """A model that does not pool gives its tokens or its map here."""
        output = self.model.forward_head(final)
        return rearrange(output, "b h w c -> b c h w") if output.ndim == 4 and self.channels_last else output

    def _patches(self, final: Tensor) -> Tensor:
        if final.ndim == 4:
            return final.flatten(1, 2) if self.channels_last else final.flatten(2).transpose(1, 2)
        patches = final[:, getattr(self.model, "num_prefix_tokens", 0) :]
        norm = getattr(self.model, "fc_norm", None)  # A transformer that averages its tokens normalises afterwards.
        return patches if norm is None else norm(patches)

    def _tap(self, name: str, copy: bool, module: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(self.model, Backbone) and isinstance(output, tuple):
            output = output[0]
        if self.tapped is not None and isinstance(output, Tensor):
            if output.ndim == 4 and self.channels_last:
                output = rearrange(output, "b h w c -> b c h w")
            self.tapped[name] = output.clone() if copy else output


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a - b).norm() <= 1e-4 * b.norm())
