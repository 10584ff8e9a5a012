"""A transformers model, with those of a timm model's methods that training and export use."""

import inspect
from typing import Any

import torch
from einops import rearrange
from timm.models import adapt_input_conv
from torch import Tensor, nn

from ssltk.encoders.modules import as_features
from ssltk.errors import UserError


class Backbone(nn.Module):
    """Its features are the network's pooled output or, with no pooler, its class token or the mean of its patches."""

    def __init__(self, network: Any, config: dict[str, Any], channels: int) -> None:
        super().__init__()
        if network.main_input_name != "pixel_values":
            raise UserError(f"{type(network).__name__} is no image encoder: it takes {network.main_input_name}.")
        self.network = network.requires_grad_(True)
        self.head: nn.Module = nn.Identity()
        convolutions = (name for name, part in self.named_modules() if isinstance(part, nn.Conv2d))
        self.pretrained_cfg = config | {"first_conv": next(convolutions, None)}
        self.feature_info = [{"module": f"network.{name}"} for name in _stages(network)]
        self.arguments = set(inspect.signature(network.forward).parameters)
        for name, parameter in network.named_parameters():
            if "mask_token" in name:  # It gets no gradient, which several processes would wait for.
                parameter.requires_grad_(False)
        if "noise" in self.arguments:  # A masked autoencoder would hide most patches, and shuffle the rest.
            network.config.mask_ratio = 0.0
        if channels != config["input_size"][0]:
            self._refit(channels)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        patch = self.patch_side
        options: dict[str, Any] = {}
        places = (images.shape[-2] // patch) * (images.shape[-1] // patch) if patch else None
        if "interpolate_pos_encoding" in self.arguments:
            options["interpolate_pos_encoding"] = True
        if "noise" in self.arguments and places:
            options["noise"] = torch.arange(places, device=images.device).expand(images.shape[0], -1)
        output = self.network(pixel_values=images, return_dict=True, **options)
        hidden, pooled = output["last_hidden_state"], output.get("pooler_output")
        if hidden.ndim == 4:
            hidden = patches = rearrange(hidden, "b c h w -> b (h w) c")
        else:
            patches = hidden[:, -places:] if places else hidden
        if pooled is None:
            pooled = hidden[:, 0] if hidden.shape[1] > patches.shape[1] else hidden
        return {"patches": patches, "features": self.head(as_features(pooled))}

    def forward_head(self, output: Tensor) -> Tensor:
        """From the last stage's output to the features, in most families. The caller checks that it is so in this."""
        if output.ndim == 4:
            return self.head(self.network.pooler(output).flatten(1))
        return self.head(self.network.layernorm(output[:, 0]))

    @property
    def stem(self) -> Any:
        return self.get_submodule(name) if (name := self.pretrained_cfg["first_conv"]) else None

    @property
    def patch_side(self) -> int | None:
        sides = {*self.stem.kernel_size, *self.stem.stride} if self.stem else set()
        return min(sides) if len(sides) == 1 else None

    @property
    def fused_attn(self) -> bool:
        return self.network.config._attn_implementation == "sdpa"

    @fused_attn.setter
    def fused_attn(self, fused: bool) -> None:
        self.network.config._attn_implementation = "sdpa" if fused else "eager"

    def no_weight_decay(self) -> set[str]:
        return {"position_embedding", "cls_token", "register_tokens", "relative_position_bias"}

    def set_grad_checkpointing(self, enable: bool) -> None:
        if not self.network.supports_gradient_checkpointing:
            raise NotImplementedError
        self.network.activation_checkpointing_enable()

    def reset_classifier(self, width: int) -> None:
        """Its one use is the whitening, which keeps the features' width."""
        self.head = nn.Linear(width, width) if width else nn.Identity()

    def get_classifier(self) -> nn.Module:
        return self.head

    def _refit(self, channels: int) -> None:
        self.stem.weight = nn.Parameter(adapt_input_conv(channels, self.stem.weight.detach()))
        self.stem.in_channels = self.network.config.num_channels = channels
        for part in self.network.modules():
            if hasattr(part, "num_channels") and any(inner is self.stem for inner in part.modules()):
                part.num_channels = channels


def _stages(network: nn.Module) -> list[str]:
    """The members of the list that holds the most weights. As in timm, a ResNet's stem is a stage too."""
    lists = {name: part for name, part in network.named_modules() if isinstance(part, nn.ModuleList)}
    if not lists:
        return []
    largest = max(lists, key=lambda name: sum(parameter.numel() for parameter in lists[name].parameters()))
    return ["embedder"] * hasattr(network, "embedder") + [f"{largest}.{i}" for i in range(len(lists[largest]))]
