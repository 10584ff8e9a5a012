"""torch.compile, and whether it pays back.

A GPU's own first steps decide that. On a CPU no timing does, so that a seed always gives the same weights.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from statistics import fmean, median
from typing import Any

import torch
import torch._functorch.config
from torch.utils.flop_counter import FlopCounterMode

from ssltk.errors import OptionError
from ssltk.layers import keeping_modes
from ssltk.recipe import settings
from ssltk.training.assembly import Method

SAVED_SHARE = {"cuda": 0.25, "cpu": 0.02}
"""The least share of a step's time that compiling was seen to save."""
OPERATIONS_A_SECOND = 5e10
"""Of the encoder's forward passes, in a second of training on two cores."""
UNTIMED_STEPS, TIMED_STEPS = 4, 9


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """The default mode fuses kernels, and leaves the recording to `Replay`."""
    fused = torch.compile(function, dynamic=False)

    def call(*arguments: Any) -> Any:
        # The backward pass is compiled with the forward pass, so that a failure comes before any gradient has moved.
        with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
            return fused(*arguments)

    return call


def should_compile(train: settings.Train, method: Method, device: torch.device, images: int) -> bool | None:
    """None leaves it to `FirstSteps`. `images` are those that one process will train on."""
    if train.compile is True and not _can_compile(device):
        raise OptionError(
            "train.compile", "compiling needs a C++ compiler and, on a GPU, Triton. Install them, or unset it."
        )
    if train.profile or train.compile is False or not _can_compile(device):
        return False
    if train.compile is True or device.type == "cuda":
        return train.compile is True or None
    seconds = images * _operations_an_image(method) / OPERATIONS_A_SECOND
    return repays(seconds / len(set(method.resolution)), "cpu", method.context.size)


def repays(seconds: float, device_type: str, side: int) -> bool:
    """For steps of one resolution that would take so long. Compiling is the host's work, whatever the device."""
    return seconds * SAVED_SHARE[device_type] > (110 if side <= 64 else 260)


class FirstSteps:
    """Times a resolution's first steps on the GPU, from the views to the update, with one wait at their end."""

    def __init__(self) -> None:
        self.age, self.queued = 0, 0
        self.events: list[tuple[Any, Any]] = []

    @contextmanager
    def timing(self) -> Iterator[None]:
        self.age += 1
        if self.age <= UNTIMED_STEPS:
            yield
            return
        self.queued += bool(self.events) and not self.events[-1][1].query()
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        yield
        end.record()
        self.events.append((start, end))

    @property
    def complete(self) -> bool:
        return len(self.events) == TIMED_STEPS

    def seconds_to_shorten(self, replayed: bool) -> float:
        """Of one step. Plain steps that never queue behind each other wait for the host, and gain nothing."""
        self.events[-1][1].synchronize()
        if not replayed and self.queued < TIMED_STEPS // 2:
            return 0.0
        return median(start.elapsed_time(end) for start, end in self.events) / 1000


@torch.no_grad()
def _operations_an_image(method: Method) -> float:
    """Of the encoder's forward passes over all of an image's views."""
    encoder, context = method.objective.encoder, method.context
    pixels = torch.zeros(1, context.channels, context.size, context.size, device=next(encoder.parameters()).device)
    with keeping_modes(encoder), FlopCounterMode(display=False) as counter:
        encoder.eval()(pixels)
    area = sum((side / context.size) ** 2 for side in context.views.values())
    return counter.get_total_flops() * area * fmean(share**2 for share in method.resolution)


def _can_compile(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(find_spec("triton") and shutil.which("gcc")) and torch.cuda.get_device_capability(device) >= (7, 0)
    return device.type == "cpu" and bool(shutil.which(os.environ.get("CXX", "g++")))
