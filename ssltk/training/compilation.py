"""Decide whether torch.compile pays back. The answer never depends on a timing, so a resumed run gets the same one."""

import os
import shutil
from importlib.util import find_spec

import torch

from ssltk.errors import OptionError
from ssltk.recipe import settings
from ssltk.training.assembly import Method

# Pixels through the encoder, times its parameters, from which compiling is expected to pay. On two cores it takes a
# minute and saves 2% of a ResNet-18 step, and this much work takes three hours. The GPU's figure is an estimate.
WORTHWHILE = {"cpu": 2e16, "cuda": 2e17}


def should_compile(train: settings.Train, method: Method, device: torch.device, images: int) -> bool:
    if train.compile is True and not _can_compile(device):
        raise OptionError(
            "train.compile", "compiling needs a C++ compiler and, on a GPU, Triton. Install them, or unset it."
        )
    if train.profile or train.compile != "auto":
        return not train.profile and bool(train.compile)
    parameters = sum(parameter.numel() for parameter in method.objective.encoder.parameters())
    work = images * sum(size**2 for size in method.views.sizes.values()) * parameters
    return work >= WORTHWHILE.get(device.type, float("inf")) and _can_compile(device)


def _can_compile(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(find_spec("triton") and shutil.which("gcc")) and torch.cuda.get_device_capability(device) >= (7, 0)
    return device.type == "cpu" and bool(shutil.which(os.environ.get("CXX", "g++")))
