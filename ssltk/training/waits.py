"""Notice where code would make the host wait for a GPU, which a recording cannot hold."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_READERS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.cpu)


@contextmanager
def watching_for_waits(device: torch.device) -> Iterator[list[str]]:
    """Yield a list that gains the name of each operation that would wait."""
    found: list[str] = []
    with _Calls(device, found), _Kernels(device, found):
        yield found


class _Kernels(TorchDispatchMode):
    def __init__(self, device: torch.device, found: list[str]) -> None:
        super().__init__()
        self.device, self.found = device, found

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [x for x in tree_leaves(args) if isinstance(x, Tensor) and x.device.type == self.device.type]
        if operation is torch.ops.aten.index.Tensor:
            if any(index is not None and index.dtype == torch.bool for index in args[1]):
                self.found.append("indexing by a mask")
        elif tensors and _DEPENDS_ON_VALUES.intersection(operation.tags):
            name = operation.overloadpacket.__name__
            self.found.append(".item(), float() or `if tensor`" if name == "_local_scalar_dense" else name)
        return operation(*args, **(kwargs or {}))


class _Calls(TorchFunctionMode):
    """For what runs no kernel on a CPU."""

    def __init__(self, device: torch.device, found: list[str]) -> None:
        super().__init__()
        self.device, self.found = device, found

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, known = kwargs or {}, len(self.found)
        result = function(*args, **kwargs)
        if function in _READERS and args[0].device.type == self.device.type:
            self.found.append(f".{function.__name__}()")
        elif function is Tensor.new_tensor or (function is torch.tensor and kwargs.get("device") is not None):
            self.found.append("a tensor made from Python values")
        elif function is torch.nn.functional.one_hot and len(args) + len(kwargs) > 1:
            del self.found[known:]  # Given the number of classes, only a CPU checks the values.
        return result
