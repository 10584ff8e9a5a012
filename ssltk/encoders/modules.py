"""An nn.Module that no library can rebuild, as an encoder's model."""

import copy
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import safetensors.torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from ssltk.contracts.encoder import WEIGHTS, plain_weights
from ssltk.errors import UserError

TICKET = "module.txt"
_EXPORTED: dict[str, nn.Module] = {}


class ModuleSource:
    """It stands where a `ModelSource` does. An export holds its weights and never its code."""

    names_weights, channels = False, 3

    def __init__(self, module: nn.Module, config: dict[str, Any] | None = None) -> None:
        self.module, self.architecture = module, type(module).__name__
        if next(module.parameters(), None) is None:
            raise UserError(f"{self.architecture} has no parameters, so it cannot be an encoder.")
        # A module gets pixels from 0 to 1, but timm's and torchvision's models expect them normalised.
        self.config: dict[str, Any] = {"input_size": (3, 224, 224), "mean": (0.0,), "std": (1.0,)}
        self.config |= {"crop_pct": 1.0, "crop_mode": "center", "interpolation": "bicubic"}
        if type(module).__module__.startswith("torchvision.models"):
            self.config |= {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}
        self.config |= config or getattr(module, "pretrained_cfg", {})
        self.best_size: int = max(self.config["input_size"][1:])

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def create(self, pretrained: bool, args: dict[str, Any], size: int, channels: int, other_sizes: bool) -> nn.Module:
        """A copy, so that training leaves the caller's module as it was."""
        if args:
            raise UserError("args are for a model that ssltk builds, and this one is built already. Remove them.")
        return copy.deepcopy(self.module).cpu().float()

    def export(self, model: nn.Module, folder: Path, data_config: dict[str, Any]) -> None:
        """The ticket lets this process, which has the module's code, open the export again."""
        safetensors.torch.save_file(plain_weights(model), folder / WEIGHTS)
        ticket = f"{self.architecture} {uuid.uuid4()}\n"
        _EXPORTED[ticket] = self.module
        (folder / TICKET).write_text(ticket, encoding="utf-8")

    def snippet(self, model: nn.Module, folder: Path) -> list[str]:
        weights = f"safetensors.torch.load_file({str(folder / WEIGHTS)!r})"
        return ["import safetensors.torch", f"module.load_state_dict({weights})"]


def module_of(folder: Path, named: object) -> nn.Module:
    """The module whose weights an export holds: the one that the caller has named, or the one that wrote it."""
    module = named if isinstance(named, nn.Module) else _EXPORTED.get((folder / TICKET).read_text(encoding="utf-8"))
    if module is None:
        raise UserError(
            f"{folder} holds the weights of an nn.Module, and not its code. In Python, load them with "
            f"module.load_state_dict(safetensors.torch.load_file({str(folder / WEIGHTS)!r})), and pass the module."
        )
    return module


def structure(module: nn.Module, but: str | Sequence[str]) -> list[tuple[str, type, str]]:
    """Without the parts named in `but`, and without dropout, whose rates timm does not record."""
    left_out = tuple(f"{name}." for name in ([but] if isinstance(but, str) else but))
    parts = ((name, part) for name, part in module.named_modules() if not f"{name}.".startswith(left_out))
    return [(name, type(part), part.extra_repr()) for name, part in parts if "drop" not in name]


def stages_of(module: nn.Module) -> list[str]:
    """Its direct parts that hold weights."""
    parts = [name for name, part in module.named_children() if next(part.parameters(), None) is not None]
    return [name for name in parts if name not in ("features", "patches")]


def as_features(output: Any) -> Tensor:
    """[batch, dim]: a map or a row of tokens is averaged. Of several outputs, "features" or the pooled one is taken."""
    if isinstance(output, Mapping):
        output = next((output[x] for x in ("features", "pooler_output", "last_hidden_state") if x in output), None)
    if not isinstance(output, Tensor) or output.ndim not in (2, 3, 4):
        raise UserError(
            "the module must return [batch, dim], [batch, tokens, dim], [batch, dim, height, width], "
            'or a dict with "features".'
        )
    if output.ndim == 2:
        return output
    return output.mean(1) if output.ndim == 3 else output.mean((2, 3))
