"""Each kernel, checked as CUDA would check it, and then run or recorded."""

import os
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ssltk.testing.gpu.card import CPU, Card, Generator, HostGenerator, tensors_in
from ssltk.testing.gpu.graphs import written_by
from ssltk.training.waits import DEPENDS_ON_VALUES

INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
ALSO_WAIT = ("_linalg_check_errors", "_linalg_svd", "_linalg_eigh", "linalg_eig", "linalg_lstsq", "histc")
ALSO_TAKE_HOST_SCALARS = ("_foreach_", "_fused_", "fill", "masked_fill", "index_fill", "where", "floor_divide")
ONLY_TAKE_FLOATS = ("mm", "bmm", "addmm", "mv", "dot", "convolution", "upsample_bi", "_upsample_bi")


class Kernels(TorchDispatchMode):
    def __init__(self, card: Card) -> None:
        super().__init__()
        self.card = card
        self.creating = False
        """Whether a tensor that is made from nothing is the card's, as it is within a call on the card's tensors."""
        self.checks_values = True

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        card, kwargs, name = self.card, dict(kwargs or {}), operation.overloadpacket.__name__
        tensors = tensors_in(*args, *kwargs.values())
        host = [tensor for tensor in tensors if not card.holds(tensor)]
        computes_there = len(host) < len(tensors)
        asked_for = getattr(kwargs.get("device"), "type", None) == "cuda"  # As in a backward pass, which Calls misses.
        there = computes_there or asked_for or (self.creating and not tensors)
        for generator in (x for x in (*args, *kwargs.values()) if isinstance(x, HostGenerator)):
            if Generator.is_the_cards(generator) != there:
                raise RuntimeError(f"Expected a '{'cuda' if there else 'cpu'}' device type for generator ({name})")
        if not there or operation.namespace != "aten" or name == "set_":
            return operation(*args, **kwargs)
        if os.getpid() != card.process:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
        if asked_for:
            kwargs["device"] = CPU
        if name == "copy_" and host:
            card.transfer(args[1], upload=card.holds(args[0]), non_blocking=len(args) > 2 and args[2])
        elif name in INDEXING:
            self._check_indexing(args, host)
        elif computes_there:
            self._check(operation, name, args, kwargs, host)
        result = card.capturing.add(operation, args, kwargs) if card.capturing else card.run(operation, args, kwargs)
        if name != "copy_":
            for output in tensors_in(result):
                card.take(output)
        return result

    def _check_indexing(self, args: Any, host: list[Tensor]) -> None:
        card, indices, values = self.card, tensors_in(args[1]), tensors_in(*args[2:])
        if not card.holds(args[0]) or any(x.ndim and not card.holds(x) for x in values):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
        masks = [index for index in indices if index.dtype == torch.bool]
        is_masked_fill = len(masks) == len(indices) == 1 and values and not card.holds(values[0])
        for tensor in host:
            if not (is_masked_fill and tensor is values[0]):
                card.transfer(tensor, upload=True)
        if not is_masked_fill and any(map(card.holds, masks)):
            card.wait("indexing by a mask")

    def _check(self, operation: Any, name: str, args: Any, kwargs: Any, host: list[Tensor]) -> None:
        if host:
            takes_scalars = torch.Tag.pointwise in operation.tags or name.startswith(ALSO_TAKE_HOST_SCALARS)
            writes_to_host = not all(map(self.card.holds, written_by(operation, args, kwargs)))
            if not takes_scalars or writes_to_host or any(tensor.ndim for tensor in host):
                raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu ({name})")
        if self.checks_values and (name in ALSO_WAIT or DEPENDS_ON_VALUES.intersection(operation.tags)):
            self.card.wait(name)
        if name.startswith(ONLY_TAKE_FLOATS) and not args[0].is_floating_point():
            raise NotImplementedError(f'"{name}_cuda" not implemented for {args[0].dtype}')
        if name.startswith("_fused_"):
            for of_one_parameter in zip(*(x for x in args if isinstance(x, list) and x), strict=True):
                if len({_layout(tensor) for tensor in of_one_parameter if tensor.numel() > 1}) > 1:
                    raise RuntimeError("params, grads and states must have same dtype, device, and layout")


def _layout(tensor: Tensor) -> tuple[int, ...]:
    return tuple(stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1)
