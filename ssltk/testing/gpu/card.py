"""The stand-in's state: what lies in its memory, and what it has been asked to do."""

import os
import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
HostGenerator = torch.Generator


class Card:
    def __init__(self, memory: float, bf16: bool) -> None:
        self.memory, self.bf16 = memory, bf16
        self.used = self.peak = 0
        """Bytes of live tensors."""
        self.recordings = self.replays = 0
        self.waits, self.uploads = Counter[str](), Counter[str]()
        """How often each line of code made the host wait, or sent a tensor."""
        self.graphs: weakref.WeakSet[Any] = weakref.WeakSet()
        """The recordings that have not been freed."""
        self.capturing: Any = None
        self.on_side_stream, self.process = False, os.getpid()
        self.generator = Generator(CUDA)

    def holds(self, tensor: Tensor) -> bool:
        return marks_of(tensor).get("card") is self

    def take(self, tensor: Tensor) -> Tensor:
        """Count a new tensor as the card's, until its storage is freed."""
        if not self.holds(tensor):
            storage = storage_of(tensor)
            if self.used + (size := storage.nbytes()) > self.memory:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size:,} bytes.")
            vars(storage)["card"] = self
            self._count(size)
            weakref.finalize(storage, self._count, -size).atexit = False
        return tensor

    def wait(self, cause: str) -> None:
        self._forbid_in_capture(cause)
        self.waits[f"{_caller()} {cause}"] += 1

    def transfer(self, source: Tensor, upload: bool, non_blocking: bool = False) -> None:
        if upload:
            pinned = "pinned" in marks_of(source)
            if not pinned:
                self._forbid_in_capture("a copy from memory that is not pinned")
            self.uploads[f"{_caller()} {'pinned' if pinned else 'pageable'}"] += 1
        if not (upload and non_blocking):
            self.wait("a blocking upload" if upload else "a download")

    def run(self, operation: Any, args: Any, kwargs: Any) -> Any:
        """One kernel, on the CPU."""
        if operation is torch.ops.aten.convolution_backward.default and _trips_onednn(*args[1:5]):
            with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
                return operation(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded not in operation.tags or kwargs.get("generator") is not None:
            return operation(*args, **kwargs)
        host = torch.default_generator
        before = host.get_state()
        host.set_state(self.generator.get_state())
        try:
            return operation(*args, **kwargs)
        finally:
            self.generator.set_state(host.get_state())
            host.set_state(before)

    def _count(self, size: int) -> None:
        self.used += size
        self.peak = max(self.peak, self.used)

    def _forbid_in_capture(self, what: str) -> None:
        if self.capturing:
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({what})")


class Generator(HostGenerator):
    """torch.Generator, for either device. Kernels are handed another Python object, so one is known by its address."""

    _living: ClassVar[weakref.WeakValueDictionary[int, Any]] = weakref.WeakValueDictionary()
    device = CUDA
    _cdata: int

    def __new__(cls, device: Any = "cpu") -> Any:
        return super().__new__(cls) if torch.device(device).type == "cuda" else HostGenerator()

    def __init__(self, device: Any) -> None:
        self._living[self._cdata] = self

    @classmethod
    def is_the_cards(cls, generator: Any) -> bool:
        return generator._cdata in cls._living

    def clone_state(self) -> "Generator":
        return self

    def graphsafe_set_state(self, state: Any) -> "Generator":
        return self


def storage_of(tensor: Tensor) -> Any:
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def marks_of(tensor: Tensor) -> dict[str, Any]:
    return vars(storage_of(tensor)) if torch._C._has_storage(tensor) else {}


def tensors_in(*values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(*value)
    return found


@contextmanager
def unwatched() -> Iterator[None]:
    """For the stand-in's own work on tensors."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def _trips_onednn(pixels: Tensor, weight: Tensor, bias: Any, stride: list[int]) -> bool:
    """The cases of `patches.avoid_onednn_faults`, which a run on a GPU does not apply."""
    return max(stride) > 1 and (min(pixels.shape[2:]) < max(stride) or (weight[0].numel() == weight.shape[1] < 16))


def _caller() -> str:
    """The innermost line that is neither torch's nor the stand-in's."""
    frame, libraries = sys._getframe(), tuple(os.path.dirname(file) + os.sep for file in (__file__, torch.__file__))
    while frame.f_back and frame.f_code.co_filename.startswith(libraries):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
