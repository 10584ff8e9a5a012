"""Start Accelerate in the precision that suits the hardware."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from accelerate import Accelerator, DistributedType
from accelerate.utils import gather_object

from ssltk import console, patches
from ssltk.errors import UserError
from ssltk.hardware import best_device, cpu_has_bf16

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_precision(asked: str, device_type: str) -> str:
    """The launcher says "no" when the user chose nothing. Any other value of its beats the recipe."""
    launcher = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    asked = asked if launcher == "no" else launcher
    if asked not in (*DTYPES, "auto"):
        raise UserError(f"ssltk does not train in {asked}. Use bf16 or fp16.")
    if device_type == "cuda":
        best = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    else:
        best = "bf16" if device_type == "cpu" and cpu_has_bf16() else "fp32"
    if device_type == "cpu" and asked == "fp16":
        console.say("note", "a CPU does not train in fp16, so this run uses fp32")
        return "fp32"
    if device_type == "cpu" and asked == "bf16" and best != "bf16":
        console.say("note", 'this CPU only emulates bf16, which is many times slower than train.precision = "auto"')
    return best if asked == "auto" else asked


@contextmanager
def accelerating(asked: str) -> Iterator[tuple[Accelerator, str]]:
    """Yield Accelerate and the precision in use. Its state is global, and is cleared so that another run can follow."""
    cpu = best_device().type == "cpu" or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
    precision = choose_precision(asked, "cpu" if cpu else best_device().type)
    patches.forget_accelerate_state()
    # Without cpu=True, each of several CPU processes takes itself for the only one.
    accelerator = Accelerator(cpu=cpu, mixed_precision="no" if precision == "fp32" else precision)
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
