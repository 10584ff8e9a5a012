"""A stand-in for a CUDA graph on a CPU.

As a graph does, it keeps each kernel with its Python numbers and its tensors' addresses, and runs none of the step's
Python again. So whatever a recording would freeze shows as a difference from plain steps.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ssltk.training.replay import RecordingFailed, Result
from ssltk.training.waits import watching_for_waits


@dataclass
class _Kernel:
    operation: Any
    args: Any
    kwargs: Any
    allocated: dict[int, Tensor]
    """The outputs that have memory of their own, by position."""

    def run(self) -> None:
        outputs = _tensors(self.operation(*self.args, **self.kwargs))
        for position, address in self.allocated.items():
            address.copy_(outputs[position])


class EmulatedRecorder(TorchDispatchMode):
    """Use it under `devices.as_on_a_gpu`, since it cannot see NumPy."""

    def __init__(self) -> None:
        super().__init__()
        self.kernels: list[_Kernel] = []
        self.recordings = self.replays = 0

    def warm_up(self, function: Callable[[], Result]) -> Result:
        self.kernels = []
        return function()

    def record(self, function: Callable[[], Result]) -> Result:
        with self, watching_for_waits(torch.device("cpu")) as waits:
            result = function()
        if waits:
            raise RecordingFailed(f"it reads a tensor's value, in {waits[0]}")
        self.recordings += 1
        return result

    @torch.no_grad()
    def replay(self) -> None:
        self.replays += 1
        for kernel in self.kernels:
            kernel.run()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Aliases keep the shapes that the arguments have now, which a later in-place view may change.
        kept_args, kept_kwargs = tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}))
        result = operation(*args, **(kwargs or {}))
        existing = {tensor.untyped_storage().data_ptr() for tensor in _tensors((args, kwargs))}
        allocated = {
            position: output.detach()
            for position, output in enumerate(_tensors(result))
            if output.untyped_storage().data_ptr() not in existing
        }
        if allocated or (operation._schema.is_mutable and torch.Tag.inplace_view not in operation.tags):
            self.kernels.append(_Kernel(operation, kept_args, kept_kwargs, allocated))
        return result


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
