"""The calls that name a device or cross between two, which torch would hand to a driver before any kernel runs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ssltk.testing.gpu.card import CPU, Card, tensors_in, unwatched
from ssltk.testing.gpu.graphs import check_streams
from ssltk.testing.gpu.kernels import Kernels


class Calls(TorchFunctionMode):
    def __init__(self, card: Card, kernels: Kernels) -> None:
        super().__init__()
        self.card, self.kernels = card, kernels

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        card, kwargs, name = self.card, dict(kwargs or {}), getattr(function, "__name__", "")
        if name in ("__get__", "__set__"):
            return function(*args, **kwargs)
        if name in ("to", "type_as", "cpu", "cuda"):
            return self._to(name, *args, **kwargs)
        there = any(map(card.holds, tensors_in(*args, *kwargs.values())))
        if there and name == "__deepcopy__":
            tensor, memo = args
            return memo.setdefault(id(tensor), tensor.detach().clone().requires_grad_(tensor.requires_grad))
        if there:
            self._check(name, args)
        if kwargs.get("device") is not None and (asked := torch.device(kwargs["device"]).type) != "meta":
            there, kwargs["device"] = asked == "cuda", CPU
        if name in ("tensor", "as_tensor", "new_tensor"):
            return self._to("cuda" if there else "cpu", function(*args, **kwargs))
        if (name.endswith("_like") or name.startswith("new_")) and card.holds(args[0]) != there:
            args = (self._copy(args[0].detach(), there), *args[1:])
        before = self.kernels.creating, self.kernels.checks_values
        # Given the number of classes, only a CPU's one_hot checks the values.
        self.kernels.creating, self.kernels.checks_values = there, name != "one_hot" or len(args) + len(kwargs) == 1
        try:
            return function(*args, **kwargs)
        finally:
            self.kernels.creating, self.kernels.checks_values = before

    def _check(self, name: str, args: Any) -> None:
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        if name == "tolist":
            self.card.wait(name)
        if name == "backward":
            check_streams(self.card, tensors_in(args[0]))

    def _to(self, name: str, tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
        parse: Any = torch._C._nn._parse_to
        device, dtype, non_blocking, layout = parse(*([name] if name in ("cpu", "cuda") else args), **kwargs)
        if args and isinstance(args[0], Tensor):
            device = args[0].device
        if device is not None and device.type == "meta":
            return tensor.to(device)
        if device is not None and (upload := device.type == "cuda") != self.card.holds(tensor):
            self.card.transfer(tensor, upload, non_blocking)
            tensor, copy = self._copy(tensor, upload), False
        return tensor.to(dtype or tensor.dtype, copy=copy, memory_format=layout or torch.preserve_format)

    def _copy(self, tensor: Tensor, to_the_card: bool) -> Tensor:
        with unwatched():
            copy = tensor.clone()
        return self.card.take(copy) if to_the_card else copy
