"""Record the step's device part once as a CUDA graph, and replay it: one launch in place of a thousand."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ssltk import console, patches
from ssltk.contracts.views import on_device
from ssltk.errors import OptionError
from ssltk.hardware import distributed
from ssltk.recipe import settings
from ssltk.training.snapshot import Snapshot

WARM_UP = 2
"""Plain steps before each recording, in which cuDNN chooses its kernels and the optimiser makes its state."""
Result = TypeVar("Result")


class RecordingFailed(Exception):
    """The step has not run, and can be taken plainly."""


@dataclass(frozen=True)
class Witness(Generic[Result]):
    """What a replay needs to check itself."""

    snapshot: Callable[[], Snapshot]
    evidence: Callable[[Result], dict[str, Tensor]]
    """What the step that has just run computed, by name."""
    dtype: torch.dtype


class _PlainStep(NamedTuple):
    before: Snapshot
    inputs: Any
    evidence: dict[str, Tensor]


class Replay(Generic[Result]):
    """Takes two plain steps, records the third, and from then on copies each step's inputs to where that one read its.

    A recording is used only once it has repeated the second step, whose inputs it has never seen. That takes no more
    memory than a step does, which a plain step beside the recording would double.
    """

    def __init__(self, device: torch.device, zero_grad: Callable[[], None], witness: Witness[Result]) -> None:
        self.device, self.zero_grad, self.witness, self.stream = device, zero_grad, witness, torch.cuda.Stream()
        self.forget()

    def forget(self) -> None:
        """Free the recording. The next step is the first of another warm-up."""
        self.age = 0
        self._graph: Any = None
        self._fixed: Any = None
        self._result: Any = None
        self._plain: _PlainStep | None = None

    def __call__(self, function: Callable[[Any], Result], inputs: Any) -> Result:
        if self.age < WARM_UP:
            result = self._warm_up(function, on_device(inputs, self.device))
        else:
            if self._graph is None:
                self._record(function, inputs)
            result = self._replay(inputs)
        self.age += 1
        return result

    def _warm_up(self, function: Callable[[Any], Result], inputs: Any) -> Result:
        before = self.witness.snapshot() if self.age == WARM_UP - 1 else None
        self.zero_grad()
        self.stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self.stream):
                result = function(inputs)
        finally:
            torch.cuda.current_stream().wait_stream(self.stream)
        if before:
            self._plain = _PlainStep(before, inputs, self._evidence(result))
        return result

    def _record(self, function: Callable[[Any], Result], inputs: Any) -> None:
        """This changes nothing, whether or not it succeeds."""
        self.zero_grad()  # To None, so that a replay overwrites the gradients and does not add to them.
        now = self.witness.snapshot()
        try:
            self._capture(function, inputs)
            self._check()
        except RecordingFailed:
            now.restore()
            raise
        now.restore_values()

    def _capture(self, function: Callable[[Any], Result], inputs: Any) -> None:
        self._fixed = tree_map_only(Tensor, lambda tensor: tensor.to(self.device, copy=True), inputs)
        graph = torch.cuda.CUDAGraph()
        try:
            # thread_local: another thread, such as the loader's, may call CUDA meanwhile.
            with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
                self._result = function(self._fixed)
        except Exception as error:
            patches.leave_failed_capture()
            raise RecordingFailed from error
        self._graph = graph

    def _check(self) -> None:
        plain, self._plain = self._plain, None
        assert plain is not None
        plain.before.restore_values()
        replayed = self._evidence(self._replay(plain.inputs))
        noise = 1e-4 if self.witness.dtype == torch.float32 else 1e-2  # Some kernels add up in no fixed order.
        for name, expected in plain.evidence.items():
            found = replayed.get(name)
            if found is None or found.shape != expected.shape:
                raise RecordingFailed(f"a replay gives no {name} like a plain step's")
            if (gap := (found - expected).norm() / expected.norm().clamp(min=1e-3)) > noise:
                raise RecordingFailed(f"a replay's {name} differs from a plain step's by {gap:.2%}")

    def _replay(self, inputs: Any) -> Result:
        load(self._fixed, inputs)
        self._graph.replay()
        return self._result

    def _evidence(self, result: Result) -> dict[str, Tensor]:
        found = self.witness.evidence(result).items()
        return {name: x.detach().cpu().double().nan_to_num(1e30, 1e30, -1e30) for name, x in found}


def load(fixed: Any, inputs: Any) -> None:
    old, new = tree_leaves(fixed), tree_leaves(inputs)
    if [getattr(leaf, "shape", leaf) for leaf in old] != [getattr(leaf, "shape", leaf) for leaf in new]:
        raise RecordingFailed("the views' shapes change from step to step")
    for address, value in zip(old, new, strict=True):
        if isinstance(address, Tensor):
            address.copy_(value, non_blocking=True)


def wants_replay(train: settings.Train, device: torch.device) -> bool:
    """Whether the settings and the hardware allow it."""
    possible = device.type == "cuda" and distributed.processes() == 1 and not train.profile
    if train.replay is True and not possible:
        raise OptionError("train.replay", 'it needs one process on one CUDA GPU, and no profile. Set it to "auto".')
    return possible and bool(train.replay)


def can_replay(train: settings.Train, obstacles: list[str]) -> bool:
    """`obstacles` say which components cannot be recorded."""
    if obstacles and train.replay is True:
        raise OptionError("train.replay", f'{"; ".join(obstacles)}. Set it to "auto" for plain steps.')
    if obstacles:
        console.say("note", f"the steps are not replayed, which makes a small model slower: {'; '.join(obstacles)}")
    return not obstacles
