"""Exchange tensors between training processes. With one process, each function is the identity."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import lru_cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ssltk.errors import UserError

Result = TypeVar("Result")
_alone = False


def processes() -> int:
    return dist.get_world_size() if not _alone and dist.is_available() and dist.is_initialized() else 1


@contextmanager
def alone() -> Iterator[None]:
    """Work as if there were no other process, as evaluation does."""
    global _alone
    before, _alone = _alone, True
    try:
        yield
    finally:
        _alone = before


def patient_group() -> Any:
    """All processes, talking on the CPU. It waits for no GPU, and outlasts NCCL's ten minutes while one evaluates."""
    return _group_beside(dist.group.WORLD)


@lru_cache(maxsize=1)
def _group_beside(world: object) -> Any:
    return dist.new_group(backend="gloo", timeout=timedelta(days=7))


def on_main(action: Callable[[], Result]) -> Result:
    """Run on the main process, and give its result, or the user's mistake, to all."""
    if processes() == 1:
        return action()
    outcome: list[Any] = [None, None]
    if dist.get_rank() == 0:
        try:
            with alone():
                outcome[0] = action()
        except UserError as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome, group=patient_group())
    if outcome[1]:
        raise outcome[1]
    return outcome[0]


def own_rows(count: int) -> slice:
    """Where this process's `count` rows lie in a gathered tensor."""
    rank = dist.get_rank() if processes() > 1 else 0
    return slice(rank * count, (rank + 1) * count)


def gather(tensor: Tensor) -> Tensor:
    """Join every process's rows in rank order. Gradients flow back to the process that made each row."""
    return _Gather.apply(tensor) if processes() > 1 else tensor


def average(tensor: Tensor) -> Tensor:
    """The mean over processes, detached."""
    return total(tensor) / processes() if processes() > 1 else tensor.detach()


def total(tensor: Tensor) -> Tensor:
    """The sum over processes, detached."""
    if processes() == 1:
        return tensor.detach()
    summed = tensor.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(summed)
    return summed


def is_own_turn(turn: int) -> bool:
    """For work that the processes take in turns."""
    return processes() == 1 or turn % processes() == dist.get_rank()


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        parts = [tensor.new_empty(tensor.shape) for _ in range(processes())]
        dist.all_gather(parts, tensor.contiguous())
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        # Every process's loss may read these rows. DDP averages afterwards, so this is a sum.
        return total(gradient)[own_rows(len(gradient) // processes())]
