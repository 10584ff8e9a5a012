"""Record the step's device part once as a CUDA graph, and replay it: one launch in place of a thousand."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ssltk import console, patches
from ssltk.errors import OptionError
from ssltk.hardware import distributed
from ssltk.recipe import settings

WARM_UP = 2
"""Real steps before each recording, in which cuDNN chooses its kernels and the optimiser makes its state."""
Result = TypeVar("Result")


class RecordingFailed(Exception):
    """The step has not run, and can be taken plainly."""


class Recorder(Protocol):
    def warm_up(self, function: Callable[[], Result]) -> Result:
        """Forget any recording, and run the function."""

    def record(self, function: Callable[[], Result]) -> Result:
        """Record the function, and run it once."""

    def replay(self) -> None:
        """Run the recorded kernels again. They read and write the same addresses."""


class CudaRecorder:
    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self.graph: Any = None

    def warm_up(self, function: Callable[[], Result]) -> Result:
        self.graph = None
        self.stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self.stream):
                return function()
        finally:
            torch.cuda.current_stream().wait_stream(self.stream)

    def record(self, function: Callable[[], Result]) -> Result:
        self.graph = torch.cuda.CUDAGraph()
        try:
            # thread_local: another thread, such as the loader's, may call CUDA meanwhile.
            with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
                result = function()
        except Exception as error:
            patches.leave_failed_capture()
            raise RecordingFailed from error
        self.graph.replay()  # Recording ran nothing.
        return result

    def replay(self) -> None:
        self.graph.replay()


class Replay:
    """Copies each step's inputs into tensors whose addresses never change, and records anew at each resolution."""

    def __init__(self, recorder: Recorder, device: torch.device, zero_grad: Callable[[], None]) -> None:
        self.recorder, self.device, self.zero_grad = recorder, device, zero_grad
        self.fixed: Any = None
        self.result: Any = None
        self.share, self.age = 0.0, 0

    def __call__(self, function: Callable[[Any, float], Result], inputs: Any, share: float) -> Result:
        self.load(inputs)
        if share != self.share:
            self.share, self.age = share, 0
        if self.age > WARM_UP:
            self.recorder.replay()
        else:
            self.result = None
            self.zero_grad()  # To None, so that a replay overwrites the gradients and does not add to them.
            run = self.recorder.warm_up if self.age < WARM_UP else self.recorder.record
            self.result = run(partial(function, self.fixed, share))
        self.age += 1
        return self.result

    def load(self, inputs: Any) -> None:
        if self.fixed is None:
            self.fixed = tree_map_only(Tensor, lambda tensor: tensor.to(self.device).clone(), inputs)
            return
        old, new = tree_leaves(self.fixed), tree_leaves(inputs)
        if [getattr(leaf, "shape", leaf) for leaf in old] != [getattr(leaf, "shape", leaf) for leaf in new]:
            raise RecordingFailed("the views' shapes change from step to step")
        for fixed, value in zip(old, new, strict=True):
            if isinstance(fixed, Tensor):
                fixed.copy_(value, non_blocking=True)


def wants_replay(train: settings.Train, device: torch.device) -> bool:
    """Whether the settings and the hardware allow it."""
    possible = device.type == "cuda" and distributed.processes() == 1 and not train.profile
    if train.replay is True and not possible:
        raise OptionError("train.replay", 'it needs one process on one CUDA GPU, and no profile. Set it to "auto".')
    return possible and bool(train.replay)


def choose_recorder(train: settings.Train, obstacles: list[str]) -> Recorder | None:
    """`obstacles` say which components cannot be recorded."""
    if not obstacles:
        return CudaRecorder()
    if train.replay is True:
        raise OptionError("train.replay", f'{"; ".join(obstacles)}. Set it to "auto" for plain steps.')
    console.say("note", f"the steps are not replayed, which makes a small model slower: {'; '.join(obstacles)}")
    return None
