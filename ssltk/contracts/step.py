"""What every term reads during one training step."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor

from ssltk.contracts.batch import View
from ssltk.contracts.context import no_such_layer, no_such_view
from ssltk.contracts.encoder import Encoder
from ssltk.contracts.terms import Head
from ssltk.errors import UserError
from ssltk.hardware import distributed
from ssltk.hardware.precision import autocast


class Model(Protocol):
    """What a step needs of the model in training."""

    encoder: Encoder
    groups: Mapping[str, Sequence[str]]
    """For each view that shares its encoder pass, all the views in that pass."""
    kept_layers: frozenset[str] | None
    """If set, a pass lets go of its other layers at once, to save memory. Reading one of those repeats the pass."""
    domain_count: int
    dtype: torch.dtype
    generator: torch.Generator | None
    timed: Callable[[str], AbstractContextManager[None]]

    @property
    def head(self) -> Head: ...


class Views(dict[str, View]):
    def __missing__(self, name: str) -> View:
        raise no_such_view(name, self)


class Step:
    """One batch's views, and the forward passes over them.

    Each cached pass runs at most once however many terms read it, runs in the run's precision, and returns float32.
    """

    def __init__(
        self,
        model: Model,
        views: dict[str, View],
        labels: Tensor,
        domains: Tensor,
        progress: Tensor,
        indices: Tensor | None = None,
        cache: dict[str, Tensor] | None = None,
    ) -> None:
        self.views = Views(views)
        """A term may add one under a new name, such as a masked copy."""
        self.progress = progress
        """The share of training done, from 0 to 1."""
        self.indices = indices
        """[batch]: each image's place in the order that `prepare` saw, or None if the set is streamed."""
        self.encoder = model.encoder
        """Uncached, for pixels that are no view: `step.run(step.encoder, pixels)`."""
        self.cache = {} if cache is None else cache
        self.read_labels = False
        self.run_dtype = model.dtype
        self._model, self._labels, self._domains = model, labels, domains
        self._layers: dict[str, dict[str, Tensor]] = {}
        self._target_layers: dict[str, dict[str, Tensor]] = {}

    @property
    def labels(self) -> Tensor:
        """[batch]: an index into `Context.classes`, or -1 for an image with no label."""
        self.read_labels = True
        return self._labels

    @property
    def domains(self) -> Tensor:
        """[batch]: an index into `Context.domains`, or -1 for an image with no domain."""
        if not self._model.domain_count:
            raise UserError("reads each image's domain, and data.train has no domains.")
        return self._domains

    @property
    def rows(self) -> slice:
        """Where this process's images lie in what `gather` returns."""
        return distributed.own_rows(len(self._labels))

    @property
    def generator(self) -> torch.Generator | None:
        """For `generator=` in a draw on the step's device. It follows the seed and the step, alike in all processes."""
        if torch.compiler.is_compiling() and distributed.processes() == 1:
            return None  # A generator would break the graph, and the global one is seeded at each step too.
        return self._model.generator

    def random(self, *shape: int) -> Tensor:
        """[batch, *shape], uniform from 0 to 1. An image gets the same values however many processes there are."""
        count = len(self._labels) * distributed.processes()
        return torch.rand(count, *shape, generator=self.generator, device=self._labels.device)[self.rows]

    def features(self, view: str, layer: str | None = None) -> Tensor:
        """The encoder's output [batch, feature_dim], or one of its named layers."""
        return self._cached(f"layer:{layer or 'features'}:{view}", lambda: self._layer(view, layer or "features"))

    def projection(self, view: str) -> Tensor:
        """z = projector(features)."""
        return self._cached(f"projection:{view}", lambda: self._pass(self._model.head.project, self.features(view)))

    def prediction(self, view: str) -> Tensor:
        """p = predictor(z)."""
        return self._cached(f"prediction:{view}", lambda: self.predictor(self.projection(view)))

    def target(self, view: str, layer: str | None = None) -> Tensor:
        """t, the head's target for a view, or a named layer of the encoder that makes it. It carries no gradient."""
        if layer is None:
            return self._cached(f"target:{view}", lambda: self._target(view))
        return self._cached(f"target:{layer}:{view}", lambda: self._target_layer(view, layer))

    def predictor(self, tensor: Tensor) -> Tensor:
        """The head's predictor on any tensor, as a pass of its own."""
        return self._pass(self._model.head.predict, tensor)

    def run(self, module: Callable[..., Any], *inputs: Any) -> Any:
        """Call a module in the run's precision, and return its tensor, or its dict of them, as float32."""
        with self._autocast(self.run_dtype):
            output = module(*inputs)
        return {name: value.float() for name, value in output.items()} if isinstance(output, dict) else output.float()

    def gather(self, tensor: Tensor) -> Tensor:
        """All processes' rows, with gradients."""
        return distributed.gather(tensor)

    def domain_means(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        """From [batch] to [domains]: the mean of each domain's values, or 0 where the batch has none.

        With several processes this is one process's share, scaled so that their average is the whole batch's mean.
        """
        member = self.domains[:, None] == torch.arange(self._model.domain_count, device=values.device)
        weights = (member if mask is None else member & mask[:, None]).float()
        return values @ weights / distributed.average(weights.sum(0)).clamp(min=1e-6)

    def _cached(self, key: str, compute: Callable[[], Tensor]) -> Tensor:
        if key not in self.cache:
            self.cache[key] = compute()
        return self.cache[key]

    def _layer(self, view: str, layer: str) -> Tensor:
        if layer not in self._layers.get(view, ()):
            self._encode(self._model.groups.get(view, [view]), layer)
        return self._layers[view][layer].float()

    def _encode(self, names: Sequence[str], wanted: str) -> None:
        views = [self.views[name] for name in names]
        pixels, masks = _joined([x.pixels for x in views]), [x.mask for x in views if x.mask is not None]
        if masks and (len(masks) < len(views) or len({view.keep for view in views}) > 1):
            raise UserError(f"the views {', '.join(names)} share an encoder pass, so they must be masked alike.")
        with self._model.timed("encoder"), self._autocast(self._model.dtype):
            if masks:
                layers = self.encoder.forward_masked(pixels, _joined(masks), views[0].keep)
            else:
                layers = self.encoder(pixels)
        layers = self._worth_keeping(layers, wanted)
        parts = {layer: value.chunk(len(names)) if len(names) > 1 else (value,) for layer, value in layers.items()}
        for index, name in enumerate(names):
            self._layers[name] = {layer: values[index] for layer, values in parts.items()}

    def _target(self, view: str) -> Tensor:
        with self._model.timed("target"):
            return self._pass(self._model.head.target, self, view).detach()

    def _target_layer(self, view: str, layer: str) -> Tensor:
        if layer not in self._target_layers.get(view, ()):
            with self._model.timed("target"), self._autocast(self._model.dtype):
                self._target_layers[view] = self._worth_keeping(self._model.head.target_layers(self, view), layer)
        return self._target_layers[view][layer].detach().float()

    def _worth_keeping(self, layers: dict[str, Tensor], wanted: str) -> dict[str, Tensor]:
        if wanted not in layers:
            raise no_such_layer(wanted, layers)
        kept = self._model.kept_layers
        return {name: value for name, value in layers.items() if kept is None or name in kept or name == wanted}

    def _pass(self, function: Callable[..., Tensor], *inputs: Any) -> Tensor:
        with self._autocast(self._model.dtype):
            return function(*inputs).float()

    def _autocast(self, dtype: torch.dtype) -> torch.autocast:
        return autocast(self._labels.device, dtype)


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0]
