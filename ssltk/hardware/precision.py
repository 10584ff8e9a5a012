"""Which precision a device does best, and computing in one."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ssltk import console

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def cpu_has_bf16() -> bool:
    """Whether bf16 runs natively. oneDNN alone also says yes where it would emulate it."""
    if not torch.backends.mkldnn.is_available() or not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return False
    return torch.cpu._is_avx512_bf16_supported() or platform.machine() in ("aarch64", "arm64")


def choose_precision(asked: str, device_type: str) -> str:
    """What `train.precision` stands for on a device: a key of `DTYPES`."""
    if device_type == "cuda":
        best = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    else:
        best = "bf16" if device_type == "cpu" and cpu_has_bf16() else "fp32"
    if device_type == "cpu" and asked == "fp16":
        console.say("note", "a CPU does not compute in fp16, so fp32 is used")
        return "fp32"
    if device_type == "cpu" and asked == "bf16" and best != "bf16":
        console.say("note", 'this CPU only emulates bf16, which is many times slower than train.precision = "auto"')
    return best if asked == "auto" else asked


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Compute in a run's precision. For float32 that turns autocast off."""
    mixed = dtype != torch.float32
    return torch.autocast(device.type, dtype if mixed else None, enabled=mixed)


@contextmanager
def without_tf32() -> Iterator[None]:
    """Unless told otherwise, cuDNN rounds float32 to ten bits, and a caller may have allowed that for products too."""
    backends = torch.backends
    switches = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv  # type: ignore[attr-defined]
    before = [switch.fp32_precision for switch in switches]
    for switch in switches:
        switch.fp32_precision = "ieee"
    try:
        yield
    finally:
        for switch, value in zip(switches, before, strict=True):
            switch.fp32_precision = value
