"""The encoder that a run started from, made a fair one to compare with."""

import copy
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ssltk.contracts.batch import to_floats
from ssltk.inference.framing import Framed


def needs_fitting(start: nn.Module, trained: nn.Module) -> bool:
    """Whether training moved BatchNorm statistics that the start still has as they were initialised."""
    return any(not norm.num_batches_tracked for norm, _ in _moved_norms(start, trained))


@torch.no_grad()
def fit_norms(start: nn.Module, trained: nn.Module, batches: Iterable[Tensor], pretrained: bool = False) -> bool:
    """Give the start the BatchNorm statistics that the run would have left it with at a learning rate of 0.

    Those alone move a score by several points, either way. Returns whether there were any to fit.
    """
    norms = _moved_norms(start, trained, pretrained)
    if not norms:
        return False
    start.eval()
    before = []
    for norm, _ in norms:
        if not pretrained:  # It may have been fitted already, for a shorter run.
            norm.reset_running_stats()
        before.append(copy.deepcopy(norm))
        norm.reset_running_stats()
        norm.momentum, norm.training = None, True  # An even average over the batches.
    for pixels in batches:
        if len(pixels) > 1:
            start(pixels.to(next(start.parameters()).device, torch.float32))
    for (norm, updates), old in zip(norms, before, strict=True):
        unmoved = 0.0 if old.momentum is None else (1 - old.momentum) ** updates  # A short run leaves much of the old.
        for name in ("running_mean", "running_var"):
            norm.get_buffer(name).lerp_(old.get_buffer(name), unmoved)
        norm.momentum, norm.training = old.momentum, False
    return True


def mixed_batches(images: Iterable[Framed]) -> Iterator[Tensor]:
    """For `fit_norms`, where the run's views cannot be had."""
    pixels = torch.stack([image.pixels for image in images])
    order = torch.randperm(len(pixels), generator=torch.Generator().manual_seed(0))
    return (to_floats(pixels[rows]) for rows in order.split(64))


def _moved_norms(start: nn.Module, trained: nn.Module, pretrained: bool = False) -> list[tuple[_BatchNorm, int]]:
    """The start's norms, each with the number of batches that its trained twin has seen in the run."""
    after, before = (_batches_seen(x) for x in (trained, start))
    updates = {name: after.get(name, 0) - count * pretrained for name, count in before.items()}
    return [
        (x, updates[name])
        for name, x in start.named_modules()
        if isinstance(x, _BatchNorm) and updates.get(name, 0) > 0
    ]


def _batches_seen(model: nn.Module) -> dict[str, int]:
    norms = ((name, module) for name, module in model.named_modules() if isinstance(module, _BatchNorm))
    return {name: int(norm.num_batches_tracked) for name, norm in norms if norm.num_batches_tracked is not None}
