"""All that a step may change, kept on the host, so that a step can be tried and then undone."""

from collections import deque
from typing import Any

import torch
from torch import Tensor, nn

from ssltk.layers import Frozen


class Snapshot:
    """Of modules, optimisers and gradient scalers: their tensors and plain attributes. And of the generators."""

    def __init__(self, device: torch.device, *owners: object) -> None:
        self._generators = [(generator, generator.get_state()) for generator in global_generators(device)]
        self._tensors: dict[int, tuple[Tensor, Tensor]] = {}
        self._containers: dict[int, tuple[Any, Any]] = {}
        for owner in owners:
            self._note(owner)

    def restore_values(self) -> None:
        """In place, since a recording holds the tensors' addresses."""
        for tensor, values in self._tensors.values():
            tensor.detach().copy_(values)
        for generator, state in self._generators:
            generator.set_state(state)

    def restore(self) -> None:
        """Also what Python holds: numbers, and which tensor each name refers to."""
        self.restore_values()
        for container, items in self._containers.values():
            if _identities(container) != _identities(items):  # Some libraries' tables refuse any change.
                container.clear()
                (container.extend if isinstance(container, list | deque) else container.update)(items)

    def _note(self, value: Any) -> None:
        if id(value) in self._tensors or id(value) in self._containers or isinstance(value, Frozen):
            return
        if isinstance(value, Tensor):
            if _can_be_written(value):
                self._tensors[id(value)] = value, value.detach().to("cpu", copy=True)
        elif isinstance(value, nn.Module | torch.optim.Optimizer | torch.amp.GradScaler):
            self._note(vars(value))
        elif isinstance(value, dict | list | deque | set | tuple):
            if not isinstance(value, tuple):
                self._containers[id(value)] = value, dict(value) if isinstance(value, dict) else list(value)
            for item in value.values() if isinstance(value, dict) else value:
                self._note(item)


def _can_be_written(tensor: Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or tensor.is_inference() or tensor.is_meta:
        return False
    return tensor.layout == torch.strided and 0 not in tensor.stride()


def _identities(container: Any) -> list[int]:
    return [id(item) for item in ([*container, *container.values()] if isinstance(container, dict) else container)]


def global_generators(device: torch.device) -> list[torch.Generator]:
    """The host's, and then the GPU's."""
    own = [torch.cuda.default_generators[torch.cuda.current_device()]] if device.type == "cuda" else []
    return [torch.default_generator, *own]
