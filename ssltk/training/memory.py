"""Find, before the first step, how far each resolution's steps must be split to fit the device."""

import gc
import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from accelerate.utils import gather_object

from ssltk import console
from ssltk.contracts.batch import Batch
from ssltk.contracts.step import Step
from ssltk.contracts.synthetic import synthetic_batch
from ssltk.contracts.views import on_device
from ssltk.errors import UserError
from ssltk.hardware import distributed
from ssltk.recipe.resolved import Recipe
from ssltk.training.assembly import Method
from ssltk.training.micro_batches import has_batch_statistics, in_micro_batches
from ssltk.training.objective import Objective
from ssltk.training.optimizers import build_optimizer
from ssltk.training.resolution import reduced, reduced_side
from ssltk.training.snapshot import Snapshot

HEADROOM = 0.05
"""The share of the free memory that each of several processes leaves alone."""


def choose_micro_batches(
    method: Method, recipe: Recipe, images: int, canvas: int, device: torch.device
) -> dict[float, int]:
    """The micro-batch at each share of the resolution whose steps are split. `images` are one process's in a batch."""
    asked, shares = recipe.train.micro_batch, sorted(set(method.resolution), reverse=True)
    sizes = dict.fromkeys(shares, asked) if asked != "auto" and asked < images else {}
    if device.type != "cuda":  # Elsewhere too little memory gets the process killed.
        return sizes
    few = synthetic_batch(min(images, 16), canvas, method.objective.domain_count, channels=method.context.channels)
    batch = few.take(torch.arange(images) % len(few))
    for share in shares if asked == "auto" else shares[:1]:
        candidates = [None, *smaller_sizes(images)] if asked == "auto" else [sizes.get(share)]
        with distributed.alone():
            fitting = (index for index, x in enumerate(candidates) if _fits(method, recipe, batch, share, x, device))
            own = next(fitting, len(candidates))
        chosen = max(gather_object([own]))
        if chosen == len(candidates):
            raise torch.OutOfMemoryError
        if (size := candidates[chosen]) is None:
            break
        sizes[share] = size
    return sizes


def smaller_sizes(images: int) -> list[int]:
    """From the whole batch, with one encoder pass in memory at a time, through halves and thirds to single images."""
    sizes, parts = [images], 1
    while sizes[-1] > 1:
        parts = math.ceil(1.3 * parts)
        sizes.append(math.ceil(images / parts))
    return list(dict.fromkeys(sizes))


def announce(method: Method, share: float, size: int, images: int) -> None:
    at = f" at {reduced_side(method.context.size, share)} px" if len(set(method.resolution)) > 1 else ""
    part = f"{size} of a batch's {images} images" if size < images else "one pass over the batch"
    text = f"the encoder keeps {part} at a time{at}, in steps that are not replayed"
    if size < images and has_batch_statistics(method.objective.encoder):
        text += ". Its BatchNorm uses each micro-batch's statistics"
    console.say("memory", text)


def free_memory(device: torch.device) -> None:
    """A traceback's frames hold their tensors in a cycle, and autograd a failed pass's queue until the next one."""
    if device.type == "cuda":
        torch.ones((), requires_grad=True).clone().backward()
        gc.collect()
        torch.cuda.empty_cache()


@contextmanager
def explaining_memory(micro_batch: int | str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        first = "Close other programs on it" if micro_batch == "auto" else 'Set train.micro_batch lower, or to "auto"'
        second = "set a low train.micro_batch, " if micro_batch == "auto" else ""
        raise UserError(
            f"the GPU ran out of memory. {first}, {second}or set encoder.checkpointing=true: the command then goes on "
            "from its last checkpoint. Otherwise start anew with a smaller train.batch_size, views.size or encoder."
        ) from None


def _fits(method: Method, recipe: Recipe, batch: Batch, share: float, size: int | None, device: torch.device) -> bool:
    before = Snapshot(device, method.views, method.objective)
    try:
        _two_steps(method, recipe, batch.to(device), share, size)
        fits = True
    except torch.OutOfMemoryError:
        fits = False
    method.objective.zero_grad()
    if not fits:
        free_memory(device)
    before.restore()
    return fits


def _spare_bytes(objective: Objective, device: torch.device) -> int:
    """DDP keeps a copy of the gradients. And only a lone process can split a step further once training has begun."""
    if not torch.distributed.is_available() or not torch.distributed.is_initialized():
        return 0
    gradients = sum(x.nbytes for x in objective.parameters() if x.requires_grad)
    return gradients + int(HEADROOM * torch.cuda.mem_get_info(device)[0])


def _two_steps(method: Method, recipe: Recipe, batch: Batch, share: float, size: int | None) -> None:
    """The second has the optimiser's state beside its activations."""
    objective, device = method.objective, batch.pixels.device
    optimizer = build_optimizer(objective, recipe.optimizer_name, recipe.optimizer)
    _held = torch.empty(_spare_bytes(objective, device), dtype=torch.uint8, device=device)
    draws = on_device(method.draw(batch, torch.Generator().manual_seed(0), device), device)
    progress = torch.full((), 0.5, device=device)

    def step() -> None:
        optimizer.zero_grad()
        views = reduced(method.render(batch.pixels, draws), share)
        with in_micro_batches(objective, size, len(batch)):
            outcome = objective(views, batch.labels, batch.domains, progress)
        outcome.loss.backward()
        optimizer.step()
        after = Step(objective, views | outcome.added_views, batch.labels, batch.domains, progress, None, outcome.cache)
        objective.after_step(after, outcome.measures)

    step()
    step()
