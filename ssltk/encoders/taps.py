"""Read a model's named layers as it runs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from ssltk.contracts.context import no_such_layer


class Taps:
    """Forward hooks on the modules called `names`. They collect outputs while `found` is a dict."""

    def __init__(self, model: nn.Module, names: Sequence[str], *, copy: bool) -> None:
        """`copy` is for modules within a stage, where an in-place activation may follow and overwrite the output."""
        modules = dict(model.named_modules())
        for name in names:
            if name not in modules:
                raise no_such_layer(name, {name: None for name in modules if name})
        self.found: dict[str, Tensor] | None = None
        self.copy, self.channels_last = copy, getattr(model, "output_fmt", "NCHW") == "NHWC"
        self.handles = [modules[name].register_forward_hook(partial(self._tap, name)) for name in names]

    def remove(self) -> None:
        while self.handles:
            self.handles.pop().remove()

    def _tap(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if self.found is not None and isinstance(output, Tensor):
            if output.ndim == 4 and self.channels_last:
                output = rearrange(output, "b h w c -> b c h w")
            self.found[name] = output.clone() if self.copy else output


def stages_of(model: nn.Module) -> list[str]:
    """The modules that timm calls a model's feature stages."""
    modules = dict(model.named_modules())
    return [info["module"] for info in getattr(model, "feature_info", []) if info.get("module") in modules]


def intermediates(model: Any, images: Tensor) -> tuple[Tensor, list[Tensor]]:
    """What `forward_features` gives, and each stage's output, by timm's way of reading them without hooks."""
    if not hasattr(model, "num_prefix_tokens"):
        return model.forward_intermediates(images)
    final, outputs = model.forward_intermediates(images, output_fmt="NLC", return_prefix_tokens=True)
    return final, [torch.cat(output[::-1], dim=1) if isinstance(output, tuple) else output for output in outputs]


def as_patches(model: Any, final: Tensor) -> Tensor:
    """From what `forward_features` gives to [batch, patches, dim]."""
    if final.ndim == 4:
        channels_last = getattr(model, "output_fmt", "NCHW") == "NHWC"
        return final.flatten(1, 2) if channels_last else final.flatten(2).transpose(1, 2)
    # A transformer that averages its tokens has its last norm after the average.
    norm = getattr(model, "fc_norm", None) or nn.Identity()
    return norm(final[:, getattr(model, "num_prefix_tokens", 0) :])
