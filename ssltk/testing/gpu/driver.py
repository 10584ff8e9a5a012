"""Put the stand-in in torch's place for a CUDA driver, and take it away again."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from ssltk.testing.gpu import graphs
from ssltk.testing.gpu.calls import Calls
from ssltk.testing.gpu.card import CUDA, Card, Generator, marks_of, tensors_in
from ssltk.testing.gpu.kernels import Kernels

Replacements = dict[str, Any]


@contextmanager
def stand_in_gpu(memory: float = 80e9, bf16: bool = True) -> Iterator[Card]:
    """Meanwhile this thread sees one CUDA GPU with `memory` bytes. Without `bf16` it is an older card, which has fp16.

    What it yields counts `recordings`, `replays`, `waits` and `uploads`, and the bytes `used` and their `peak`.
    """
    for module in ("accelerate", "timm", "torch._dynamo"):  # As they are imported, they would ask a real driver.
        import_module(module)
    card = Card(memory, bf16)
    owners = {Tensor: _tensor(card), torch.cuda: _cuda(card), torch.accelerator: _accelerator(card), **_core()}
    with ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(patch.dict(os.environ))
        os.environ.pop("ACCELERATE_USE_CPU", None)
        for owner, replacements in owners.items():
            for name, value in replacements.items():
                stack.enter_context(patch.object(owner, name, value, create=True))
        kernels = Kernels(card)
        with Calls(card, kernels), kernels:
            yield card


def _giving(value: object) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _tensor(card: Card) -> Replacements:
    real: Any = torch._C.TensorBase.device

    def pin_memory(tensor: Tensor, device: object = None) -> Tensor:
        if card.holds(tensor):
            raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
        pinned = tensor.clone()
        marks_of(pinned)["pinned"] = True
        return pinned

    return {
        "device": property(lambda tensor: CUDA if card.holds(tensor) else real.__get__(tensor)),
        "is_cuda": property(card.holds),
        "is_cpu": property(lambda tensor: tensor.device.type == "cpu"),
        "pin_memory": pin_memory,
        "is_pinned": lambda tensor: "pinned" in marks_of(tensor),
    }


def _core() -> dict[Any, Replacements]:
    """The CPU's autocast serves as the card's, and so must not be switched by those who mean the CPU's."""
    start, is_enabled, dtype = torch.autocast.__init__, torch.is_autocast_enabled, torch.get_autocast_dtype
    group = torch._C._group_tensors_by_device_and_dtype

    def autocast(self: torch.autocast, device_type: str, *args: Any, **kwargs: Any) -> None:
        if device_type != "cuda":
            args, kwargs = (), {"enabled": is_enabled("cpu")}
        start(self, "cpu", *args, **kwargs)

    def group_by_device(*args: Any) -> dict[Any, Any]:
        return {(tensors_in(lists)[0].device, dtype): lists for (_, dtype), lists in group(*args).items()}

    return {
        torch: {
            "Generator": Generator,
            "is_autocast_enabled": lambda *_: is_enabled("cpu"),
            "get_autocast_dtype": lambda *_: dtype("cpu"),
        },
        torch.autocast: {"__init__": autocast},
        torch._C: {"_group_tensors_by_device_and_dtype": group_by_device},
    }


def _either_interface(card: Card) -> Replacements:
    """What torch.cuda and torch.accelerator both have."""
    return {
        "is_available": _giving(True),
        "device_count": _giving(1),
        "current_stream": _giving(graphs.Stream(card)),
        "set_stream": _giving(None),
        "synchronize": lambda device=None: card.wait("synchronize"),
        "empty_cache": _giving(None),
        **dict.fromkeys(("memory_allocated", "memory_reserved"), lambda device=None: card.used),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), lambda device=None: card.peak),
        "reset_peak_memory_stats": lambda device=None: setattr(card, "peak", card.used),
    }


def _accelerator(card: Card) -> Replacements:
    return _either_interface(card) | {
        "current_accelerator": _giving(torch.device("cuda")),
        "current_device_index": _giving(0),
        "set_device_index": _giving(None),
    }


def _cuda(card: Card) -> Replacements:
    major = 9 if card.bf16 else 7
    properties = SimpleNamespace(major=major, minor=0, total_memory=card.memory, L2_cache_size=50 << 20)
    return _either_interface(card) | {
        "_initialized": True,
        "current_device": _giving(0),
        "set_device": _giving(None),
        "device": _giving(nullcontext()),
        "get_device_name": _giving("stand-in GPU"),
        "get_device_capability": _giving((major, 0)),
        "get_device_properties": _giving(properties),
        "is_bf16_supported": lambda including_emulation=True: card.bf16 or including_emulation,
        "mem_get_info": lambda device=None: (int(card.memory - card.used), int(card.memory)),
        "default_generators": (card.generator,),
        **dict.fromkeys(("manual_seed", "manual_seed_all"), card.generator.manual_seed),
        "get_rng_state": lambda device=None: card.generator.get_state(),
        "set_rng_state": lambda state, device=None: card.generator.set_state(state),
        "Stream": partial(graphs.Stream, card),
        "Event": partial(graphs.Event, card),
        "default_stream": _giving(graphs.Stream(card)),
        "stream": partial(graphs.on_side_stream, card),
        "CUDAGraph": partial(graphs.Graph, card),
        "graph": partial(graphs.capturing, card),
        "is_current_stream_capturing": lambda: bool(card.capturing),
    }
