"""Start Accelerate on the device and in the precision that the recipe and the launcher ask for."""

import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from accelerate import Accelerator, DistributedType
from accelerate.utils import gather_object, patch_environment

from ssltk import patches
from ssltk.errors import OptionError, UserError
from ssltk.hardware.devices import choose_device
from ssltk.hardware.precision import DTYPES, choose_precision
from ssltk.training.snapshot import global_generators


def launched_precision(asked: str) -> str:
    """The launcher says "no" when the user chose nothing. Any other value of its beats the recipe."""
    launcher = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    asked = asked if launcher == "no" else launcher
    if asked not in (*DTYPES, "auto"):
        raise UserError(f"ssltk does not train in {asked}. Use bf16 or fp16.")
    return asked


@contextmanager
def accelerating(asked: str, asked_device: str = "auto") -> Iterator[tuple[Accelerator, str]]:
    """Yield Accelerate and the precision in use. Afterwards the process's global state is as it was."""
    device = choose_device(asked_device)
    if device.index:
        problem = f"the launcher gives each process its GPU. Set CUDA_VISIBLE_DEVICES={device.index} instead."
        raise OptionError("train.device", problem)
    precision = choose_precision(launched_precision(asked), device.type)
    with ExitStack() as stack:
        stack.enter_context(patches.own_accelerate_state())
        if choose_precision("auto", device.type) != "bf16":
            stack.enter_context(patches.orthogonalising_in_fp32())
        accelerator = _started(device, precision)
        for generator in global_generators(device):
            stack.callback(generator.set_state, generator.get_state())
        if accelerator.num_processes > 1:  # Not every launcher says how many processes share this machine's cores.
            neighbours = gather_object([platform.node()]).count(platform.node())
            stack.enter_context(patch_environment(local_world_size=neighbours))
        yield accelerator, precision


def _started(device: torch.device, precision: str) -> Accelerator:
    # Without cpu=True, each of several CPU processes takes itself for the only one.
    accelerator = Accelerator(cpu=device.type == "cpu", mixed_precision="no" if precision == "fp32" else precision)
    if accelerator.num_processes != int(os.environ.get("WORLD_SIZE", accelerator.num_processes)):
        raise UserError(f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but the processes did not find each other.")
    sharded = accelerator.distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED)
    if sharded or accelerator.gradient_accumulation_steps != 1:
        raise UserError(
            "ssltk trains with plain DDP. Turn off FSDP, DeepSpeed and gradient accumulation in the launcher. "
            "For a batch that does not fit, there is train.micro_batch."
        )
    return accelerator
