"""The encoder that a run started from, made a fair one to compare with."""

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
def fit_norms(start: nn.Module, trained: nn.Module, batches: Iterable[Tensor]) -> bool:
    """Give the start the BatchNorm statistics that the run would have left it with at a learning rate of 0.

    Those alone move a score by several points, either way. Returns whether there were any to fit.
    """
    norms = _moved_norms(start, trained)
    if not norms:
        return False
    momenta = [norm.momentum for norm, _ in norms]
    start.eval()
    for norm, _ in norms:
        norm.reset_running_stats()
        norm.momentum, norm.training = None, True  # An even average over the batches.
    for pixels in batches:
        if len(pixels) > 1:
            start(pixels.to(next(start.parameters()).device, torch.float32))
    for (norm, updates), momentum in zip(norms, momenta, strict=True):
        assert norm.running_mean is not None and norm.running_var is not None
        unmoved = 0.0 if momentum is None else (1 - momentum) ** updates  # After a short run, much of 0 and 1 is left.
        norm.running_mean.mul_(1 - unmoved)
        norm.running_var.mul_(1 - unmoved).add_(unmoved)
        norm.momentum, norm.training = momentum, False
    return True


def mixed_batches(images: Iterable[Framed]) -> Iterator[Tensor]:
    """For `fit_norms`, where the run's views cannot be had."""
    pixels = torch.stack([image.pixels for image in images])
    order = torch.randperm(len(pixels), generator=torch.Generator().manual_seed(0))
    return (to_floats(pixels[rows]) for rows in order.split(64))


def _moved_norms(start: nn.Module, trained: nn.Module) -> list[tuple[_BatchNorm, int]]:
    """The start's norms, each with the number of batches that its trained twin has seen."""
    updates = {
        name: int(module.num_batches_tracked)
        for name, module in trained.named_modules()
        if isinstance(module, _BatchNorm) and module.num_batches_tracked is not None
    }
    norms = ((name, module) for name, module in start.named_modules() if isinstance(module, _BatchNorm))
    return [(norm, updates[name]) for name, norm in norms if updates.get(name)]
