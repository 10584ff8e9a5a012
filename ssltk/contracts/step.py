"""What every term reads during one training step."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ssltk import distributed
from ssltk.contracts.batch import View
from ssltk.contracts.context import no_such_layer, no_such_view
from ssltk.contracts.encoder import Encoder
from ssltk.contracts.terms import Head
from ssltk.errors import UserError


def untimed(section: str) -> AbstractContextManager[None]:
    return nullcontext()


@dataclass
class Wiring:
    """The part of a step that stays the same all through a run."""

    encoder: Encoder
    head: Head
    groups: Sequence[Sequence[str]] = ()
    domain_count: int = 0
    dtype: torch.dtype = torch.float32
    timed: Callable[[str], AbstractContextManager[None]] = untimed


class Views(dict[str, View]):
    def __missing__(self, name: str) -> View:
        raise no_such_view(name, self)


class Step:
    """One batch's views, and the forward passes over them.

    Each cached pass runs at most once however many terms read it, runs in the run's precision, and returns float32.
    """

    def __init__(
        self,
        wiring: Wiring,
        views: dict[str, View],
        labels: Tensor,
        domains: Tensor,
        progress: Tensor,
        cache: dict[str, Tensor] | None = None,
    ) -> None:
        self.views = Views(views)
        self.progress = progress
        """The share of training done, from 0 to 1."""
        self.encoder = wiring.encoder
        """Uncached, for pixels that are no view: `step.run(step.encoder, pixels)`."""
        self.cache = {} if cache is None else cache
        self.read_labels = False
        self._wiring, self._labels, self._domains = wiring, labels, domains
        self._layers: dict[str, dict[str, Tensor]] = {}

    @property
    def labels(self) -> Tensor:
        """[batch]: an index into `Context.classes`, or -1 for an image with no label."""
        self.read_labels = True
        return self._labels

    @property
    def domains(self) -> Tensor:
        """[batch]: an index into `Context.domains`, or -1 for an image with no domain."""
        if not self._wiring.domain_count:
            raise UserError("reads each image's domain, and data.train has no domains.")
        return self._domains

    @property
    def rows(self) -> slice:
        """Where this process's images lie in what `gather` returns."""
        return distributed.own_rows(len(self._labels))

    def features(self, view: str, layer: str | None = None) -> Tensor:
        """The encoder's output [batch, feature_dim], or one of its named layers."""
        return self._cached(f"layer:{layer or 'features'}:{view}", lambda: self._layer(view, layer or "features"))

    def projection(self, view: str) -> Tensor:
        """z = projector(features)."""
        return self._cached(f"projection:{view}", lambda: self.run(self._wiring.head.project, self.features(view)))

    def prediction(self, view: str) -> Tensor:
        """p = predictor(z)."""
        return self._cached(f"prediction:{view}", lambda: self.predictor(self.projection(view)))

    def target(self, view: str) -> Tensor:
        """t, the head's target for a view. It carries no gradient."""
        return self._cached(f"target:{view}", lambda: self._target(view))

    def predictor(self, tensor: Tensor) -> Tensor:
        """The head's predictor on any tensor, as a pass of its own."""
        return self.run(self._wiring.head.predict, tensor)

    def run(self, module: Callable[..., Any], *inputs: Any) -> Any:
        """Call a module in the run's precision, and return its tensor, or its dict of them, as float32."""
        with self._autocast():
            output = module(*inputs)
        return {name: value.float() for name, value in output.items()} if isinstance(output, dict) else output.float()

    def gather(self, tensor: Tensor) -> Tensor:
        """All processes' rows, with gradients."""
        return distributed.gather(tensor)

    def domain_means(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        """From [batch] to [domains]: the mean of each domain's values, or 0 where the batch has none.

        With several processes this is one process's share, scaled so that their average is the whole batch's mean.
        """
        member = self.domains[:, None] == torch.arange(self._wiring.domain_count, device=values.device)
        weights = (member if mask is None else member & mask[:, None]).float()
        return values @ weights / distributed.average(weights.sum(0)).clamp(min=1e-6)

    def _cached(self, key: str, compute: Callable[[], Tensor]) -> Tensor:
        if key not in self.cache:
            self.cache[key] = compute()
        return self.cache[key]

    def _layer(self, view: str, layer: str) -> Tensor:
        if view not in self._layers:
            self._encode([view, *(group for group in self._wiring.groups if view in group)][-1])
        if layer not in self._layers[view]:
            raise no_such_layer(layer, self._layers[view])
        return self._layers[view][layer].float()

    def _encode(self, group: str | Sequence[str]) -> None:
        names = [group] if isinstance(group, str) else group
        pixels = [self.views[name].pixels for name in names]
        with self._wiring.timed("encoder"), self._autocast():
            layers = self.encoder(torch.cat(pixels) if len(pixels) > 1 else pixels[0])
        parts = {layer: value.chunk(len(names)) if len(names) > 1 else (value,) for layer, value in layers.items()}
        for index, name in enumerate(names):
            self._layers[name] = {layer: values[index] for layer, values in parts.items()}

    def _target(self, view: str) -> Tensor:
        with self._wiring.timed("target"):
            return self.run(self._wiring.head.target, self, view).detach()

    def _autocast(self) -> torch.autocast:
        dtype = self._wiring.dtype
        mixed = dtype != torch.float32
        return torch.autocast(self._labels.device.type, dtype if mixed else None, enabled=mixed)
