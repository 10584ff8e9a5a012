"""Start Accelerate on the device and in the precision that the recipe and the launcher ask for."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

from accelerate import Accelerator, DistributedType
from accelerate.utils import gather_object

from ssltk import patches
from ssltk.errors import OptionError, UserError
from ssltk.hardware.devices import choose_device
from ssltk.hardware.precision import DTYPES, choose_precision


def launched_precision(asked: str) -> str:
    """The launcher says "no" when the user chose nothing. Any other value of its beats the recipe."""
    launcher = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    asked = asked if launcher == "no" else launcher
    if asked not in (*DTYPES, "auto"):
        raise UserError(f"ssltk does not train in {asked}. Use bf16 or fp16.")
    return asked


@contextmanager
def accelerating(asked: str, asked_device: str = "auto") -> Iterator[tuple[Accelerator, str]]:
    """Yield Accelerate and the precision in use. Its state is global, and is cleared so that another run can follow."""
    device = choose_device(asked_device)
    if device.index:
        problem = f"the launcher gives each process its GPU. Set CUDA_VISIBLE_DEVICES={device.index} instead."
        raise OptionError("train.device", problem)
    precision = choose_precision(launched_precision(asked), device.type)
    patches.forget_accelerate_state()
    # Without cpu=True, each of several CPU processes takes itself for the only one.
    accelerator = Accelerator(cpu=device.type == "cpu", mixed_precision="no" if precision == "fp32" else precision)
    if accelerator.num_processes != int(os.environ.get("WORLD_SIZE", accelerator.num_processes)):
        raise UserError(f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but the processes did not find each other.")
    sharded = accelerator.distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED)
    if sharded or accelerator.gradient_accumulation_steps != 1:
        raise UserError(
            "ssltk trains with plain DDP. Turn off FSDP, DeepSpeed and gradient accumulation in the launcher."
        )
    if accelerator.num_processes > 1:  # Not every launcher says how many processes share this machine's cores.
        os.environ["LOCAL_WORLD_SIZE"] = str(gather_object([platform.node()]).count(platform.node()))
    try:
        yield accelerator, precision
    finally:
        patches.forget_accelerate_state()
