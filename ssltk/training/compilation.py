"""torch.compile, and whether it pays back. That never depends on a timing, so a resumed run gets the same answer."""

import os
import shutil
from collections.abc import Callable
from importlib.util import find_spec
from statistics import fmean
from typing import Any

import torch
import torch._functorch.config
from torch.utils.flop_counter import FlopCounterMode

from ssltk.errors import OptionError
from ssltk.layers import keeping_modes
from ssltk.recipe import settings
from ssltk.training.assembly import Method

# The encoder's forward operations that a device gets through in a second of training, and the least share of that time
# which compiling saved: on an H100 with replayed steps, and on two cores. A slower device only gains more.
OPERATIONS_A_SECOND = {"cuda": 4e13, "cpu": 5e10}
SAVED_SHARE = {"cuda": 0.25, "cpu": 0.02}
SECONDS_TO_COMPILE = {"small views": 110, "large views": 260}
LARGEST_SMALL_VIEW = 64


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """The default mode fuses kernels, and leaves the recording to `Replay`."""
    fused = torch.compile(function, dynamic=False)

    def call(*arguments: Any) -> Any:
        # The backward pass is compiled with the forward pass, so that a failure comes before any gradient has moved.
        with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
            return fused(*arguments)

    return call


def should_compile(train: settings.Train, method: Method, device: torch.device, images: int) -> bool:
    """`images` are those that one process will train on."""
    if train.compile is True and not _can_compile(device):
        raise OptionError(
            "train.compile", "compiling needs a C++ compiler and, on a GPU, Triton. Install them, or unset it."
        )
    if train.profile or train.compile is False:
        return False
    return train.compile is True or (_can_compile(device) and repays(method, device.type, images))


def repays(method: Method, device_type: str, images: int) -> bool:
    seconds = images * _operations_an_image(method) / OPERATIONS_A_SECOND[device_type]
    cost = SECONDS_TO_COMPILE["small views" if method.context.size <= LARGEST_SMALL_VIEW else "large views"]
    return seconds * SAVED_SHARE[device_type] > cost * len(set(method.resolution))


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
