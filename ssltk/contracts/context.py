"""What a component is told as it is built."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import nn

from ssltk.contracts.batch import Layout
from ssltk.errors import UserError, unknown


class Inventory(Protocol):
    """The names in the training data. Asking may cost a pass over it."""

    @property
    def classes(self) -> tuple[str, ...]: ...

    @property
    def domains(self) -> tuple[str, ...]: ...


@dataclass(frozen=True)
class Names:
    """An inventory that is known outright."""

    classes: tuple[str, ...] = ()
    domains: tuple[str, ...] = ()


@dataclass(frozen=True)
class Context:
    """The build order is views, encoder, head, constraints, and each sees what is known by then."""

    inventory: Inventory = field(default_factory=Names)
    build_augmentation: Callable[[str, dict[str, Any], "Context"], nn.Module] | None = None
    batch_size: int = 0
    """The recipe's batch size, over all processes."""
    size: int = 0
    """The side of the view being built; from the encoder on, of the first view, which is the size of evaluation."""
    views: Mapping[str, int] = field(default_factory=dict)
    """Each view's name and side."""
    layouts: Mapping[str, Layout] = field(default_factory=dict)
    """For each view, the augmentation parameters that a term may predict."""
    encoder: nn.Module = field(default_factory=nn.Identity)
    """For a head to copy. Do not keep it as an attribute: `Step.encoder` gives it at each step."""
    layers: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """One image's shape at each named layer: (channels, height, width), (tokens, channels) or (channels,)."""
    head_projection_dim: int | None = None
    channels: int = 3
    """How many channels the images have. Grey, palette and RGB pictures have three."""
    bands: dict[str, Any] | None = None
    """Which stored bands those are, and their ranges, as an export's extras have them."""
    images: int | None = None
    """How many images the training set has, if that is known without reading it."""
    load_encoder: Callable[..., Any] | None = None
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    """Where an evaluator may do heavy work. The features that it is given are on the CPU."""
    any_size: bool = False
    """Whether the encoder will be given frames of other heights and widths than the views'."""
    settled: bool = False
    """Whether `size` is that of weights which exist, so that the encoder is built for it though it suits it badly."""

    @property
    def classes(self) -> tuple[str, ...]:
        return self.inventory.classes

    @property
    def domains(self) -> tuple[str, ...]:
        return self.inventory.domains

    @property
    def feature_dim(self) -> int:
        return self.layers["features"][0]

    @property
    def projection_dim(self) -> int:
        if self.head_projection_dim is None:
            raise not_offered("projector")
        return self.head_projection_dim

    def build_encoder(self, name: str | nn.Module, size: int | None = None) -> Any:
        """A timm model or a run's encoder, with its weights and in eval mode. Wrap it in `ssltk.Frozen`.

        It takes these images' channels, and views of side `size`: by default the one at which it is best used.
        """
        assert self.load_encoder is not None
        return self.load_encoder(name, size, self.channels)

    def layer_shape(self, layer: str) -> tuple[int, ...]:
        if layer not in self.layers:
            raise no_such_layer(layer, self.layers)
        return self.layers[layer]

    def layout(self, view: str) -> Layout:
        if view not in self.views:
            raise no_such_view(view, self.views)
        return self.layouts.get(view, {})

    def several_domains(self) -> tuple[str, ...]:
        """The domains, for a term that makes no sense with fewer than two."""
        if len(self.domains) < 2:
            found = f"only '{self.domains[0]}'" if self.domains else "none"
            raise UserError(
                f"needs images from at least two domains, and data.train has {found}. Lay them out as "
                'domain/class/image, set data.layout = "domain", or give data.train = {one = "...", other = "..."}.'
            )
        return self.domains


def not_offered(part: str) -> UserError:
    return UserError(f"reads the head's {part}, and this head has none. Choose a head with one, or remove the term.")


def no_such_view(view: str, views: Mapping[str, object]) -> UserError:
    fix = "Set views.rotated = true on multi_view" if view == "x3" else "Choose views that include it"
    return UserError(f"reads the view '{view}', and the views are {', '.join(views)}. {fix}, or remove the term.")


def no_such_layer(layer: str, layers: Mapping[str, object]) -> UserError:
    message = unknown("layer", layer, layers)
    return UserError(message if "Available" in message else f"{message} Available: {', '.join(layers)}.")
