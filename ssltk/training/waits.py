"""Notice where code makes the host wait for a GPU, or sends it a tensor. A recording can hold neither."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_READERS = ("tolist", "numpy", "__array__")
_MOVERS = ("to", "cpu", "cuda", "type_as", "tensor", "as_tensor", "asarray")


@contextmanager
def watching_for_waits(device: torch.device) -> Iterator[list[str]]:
    """Yield a list that gains a phrase for each such operation, as in "reads a tensor's value in .tolist()"."""
    found: list[str] = []
    with _Calls(device, found), _Kernels(device, found):
        yield found


class _Kernels(TorchDispatchMode):
    def __init__(self, device: torch.device, found: list[str]) -> None:
        super().__init__()
        self.device, self.found = device, found

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operation.overloadpacket.__name__
        there = [x.device.type == self.device.type for x in tree_leaves(args) if isinstance(x, Tensor)]
        if name == "copy_" and there[0] != there[1]:
            self.found.append(_upload("copy_") if there[0] else _read("copy_"))
        elif name in ("index", "index_put", "index_put_") and there[0]:
            indices = [index for index in args[1] if index is not None]
            fills = name != "index" and len(indices) == 1 and args[2].numel() == 1  # That is a masked_fill.
            if any(index.device.type != self.device.type for index in indices):
                self.found.append(_upload("indexing by a list or by a tensor on the CPU"))
            elif any(index.dtype == torch.bool for index in indices) and not fills:
                self.found.append(_read("indexing by a mask"))
        elif any(there) and DEPENDS_ON_VALUES.intersection(operation.tags):
            self.found.append(_read(".item(), float() or `if tensor`" if name == "_local_scalar_dense" else name))
        return operation(*args, **(kwargs or {}))


class _Calls(TorchFunctionMode):
    """For what is not one kernel."""

    def __init__(self, device: torch.device, found: list[str]) -> None:
        super().__init__()
        self.device, self.found = device, found

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, known, name = kwargs or {}, len(self.found), getattr(function, "__name__", "")
        if name in _READERS and self._is_there(args[0]):
            self.found.append(_read(f".{name}()"))
        result = function(*args, **kwargs)
        if name == "new_tensor" and self._is_there(result):
            self.found.append(_upload(".new_tensor()"))
        elif name in _MOVERS and args and self._is_there(args[0]) != self._is_there(result):
            self.found.append(_upload(f"{name}()") if self._is_there(result) else _read(f".{name}()"))
        elif name == "one_hot" and len(args) + len(kwargs) > 1:
            del self.found[known:]  # Given the number of classes, only a CPU checks the values.
        return result

    def _is_there(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.device.type == self.device.type


def _read(where: str) -> str:
    return f"reads a tensor's value in {where}"


def _upload(where: str) -> str:
    return f"uploads a tensor at each step in {where}"
