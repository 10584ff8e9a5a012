"""One small step on made-up images, which turns a bad combination into a message before any data is decoded."""

import copy
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ssltk.contracts.batch import Batch, View
from ssltk.contracts.step import Step
from ssltk.contracts.synthetic import synthetic_batch
from ssltk.contracts.terms import Term
from ssltk.contracts.views import on_device
from ssltk.errors import OptionError, UserError, under
from ssltk.training.assembly import Method
from ssltk.training.memory import free_memory
from ssltk.training.micro_batches import in_micro_batches
from ssltk.training.objective import Weighted
from ssltk.training.resolution import reduced, reduced_side
from ssltk.training.waits import watching_for_waits

IMAGES = 13
"""An unlikely number of parts, so that a loss left as one value for each image is noticed."""


@dataclass(frozen=True)
class Findings:
    reads_labels: bool
    obstacles: list[str]
    """Why the step cannot be replayed, if that was asked."""
    loss_shapes: list[torch.Size]


def rehearse(method: Method, canvas: int, device: torch.device, for_replay: bool = False) -> Findings:
    """Also sizes the multipliers, and freezes the parameters that get no gradient, which DDP would wait for."""
    try:
        return _rehearse(method, canvas, device, for_replay)
    except torch.OutOfMemoryError:
        pass
    free_memory(device)
    with in_micro_batches(method.objective, 1, IMAGES):
        return _rehearse(method, canvas, device, for_replay)


def _rehearse(method: Method, canvas: int, device: torch.device, for_replay: bool) -> Findings:
    objective = method.objective
    saved = {name: x for name, x in objective.state_dict().items() if not nn.parameter.is_lazy(x)}
    before = {name: x.to("cpu", copy=True) if isinstance(x, Tensor) else copy.deepcopy(x) for name, x in saved.items()}
    try:
        findings = _one_step(method, canvas, device, for_replay)
        if findings.obstacles and not method.not_replayable():  # What is uploaded once, and kept, is no obstacle.
            findings = _one_step(method, canvas, device, for_replay)
    finally:
        objective.zero_grad()
        objective.load_state_dict(before, strict=False)
    for weighted, shape in zip(objective.terms, findings.loss_shapes, strict=True):
        weighted.weight.fit(shape)
    return findings


def _one_step(method: Method, canvas: int, device: torch.device, for_replay: bool) -> Findings:
    objective = method.objective
    obstacles = [f"{key} does not say replayable = True" for key in method.not_replayable()] if for_replay else []

    @contextmanager
    def trying(key: str) -> Iterator[None]:
        with under(key), ExitStack() as stack:
            waits = stack.enter_context(watching_for_waits(device)) if for_replay and not obstacles else []
            yield
        if waits:
            obstacles.append(f"{key}, or what it calls, {waits[0]}")

    batch = synthetic_batch(IMAGES, canvas, objective.domain_count, channels=method.context.channels).to(device)
    with under("views"):
        draws = on_device(method.draw(batch, torch.Generator().manual_seed(0), device), device)
    with trying("views"):
        views = method.render(batch.pixels, draws)
        _check_shapes(views, method, len(batch))
    if for_replay:
        with torch.no_grad(), trying("encoder"):
            objective.encoder(next(iter(views.values())).pixels)
    step = Step(objective, views, batch.labels, batch.domains, torch.tensor(0.5, device=device))
    losses = []
    for weighted in objective.terms:
        with trying(weighted.key):
            losses.append(_checked(weighted, weighted(step), objective.domain_count).loss)
    _refuse_identical_views(step)
    total = torch.stack([loss.sum() for loss in losses]).sum()
    if total.requires_grad:
        total.backward()
    if all(parameter.grad is None for parameter in objective.encoder.parameters()):
        raise OptionError("encoder", "no gradient reaches it, so training would change nothing. Freeze less of it.")
    for parameter in objective.parameters():
        if not nn.parameter.is_lazy(parameter):
            parameter.requires_grad_(parameter.grad is not None)
    for weighted in objective.terms:
        with torch.no_grad(), trying(weighted.key):
            weighted.criterion.after_step(step)
    passes = [key.split(":") for key in step.cache if key.startswith(("layer:", "target:"))]
    objective.read_layers = frozenset(parts[1] for parts in passes if len(parts) > 2)
    for share in set(method.resolution) - {1}:
        _try_reduced(method, reduced(views, share), batch, share)
    return Findings(step.read_labels, obstacles, [loss.shape for loss in losses])


def _refuse_identical_views(step: Step) -> None:
    """Only views with no random choice at all count, since a rare augmentation may spare a whole small batch."""
    if not {"x1", "x2"} <= {key.rpartition(":")[2] for key in step.cache}:
        return
    first, second = step.views["x1"], step.views["x2"]
    random = any(not name.startswith("center_crop.") for name in first.parameters | second.parameters)
    if not random and first.mask is None and second.mask is None and first.pixels.equal(second.pixels):
        problem = "x1 and x2 are the same image, so comparing them teaches nothing. Add an augmentation such as crop."
        raise OptionError("views.augmentations", problem)


@torch.no_grad()
def _try_reduced(method: Method, views: dict[str, View], batch: Batch, share: float) -> None:
    progress = torch.zeros((), device=batch.labels.device)
    step = Step(method.objective, views, batch.labels, batch.domains, progress)
    for weighted in method.objective.terms:
        try:
            weighted(step)
        except (RuntimeError, AssertionError, ValueError) as error:
            side = reduced_side(method.context.size, share)
            problem = f"{share} makes views of {side} px, which {weighted.name} or the encoder cannot take ({error})."
            raise OptionError("schedule.resolution", problem) from None


def _check_shapes(views: dict, method: Method, count: int) -> None:
    shapes = {name: tuple(view.pixels.shape) for name, view in views.items()}
    promised = {name: (count, method.context.channels, size, size) for name, size in method.views.sizes.items()}
    if shapes != promised:
        raise UserError(f"the views have the shapes {shapes}, where {type(method.views).__name__} promises {promised}.")


def _checked(weighted: Weighted, term: Term, domain_count: int) -> Term:
    cls = type(weighted.criterion)
    who = f"{cls.__name__} (from {_package_of(cls)})"
    if not isinstance(term.loss, Tensor):
        raise UserError(f"{who} returned a {type(term.loss).__name__}. Return a tensor, or ssltk.Term(loss).")
    if term.loss.ndim > 1 or (term.loss.shape == (IMAGES,) and domain_count != IMAGES):
        raise UserError(
            f"{who} returned a loss of shape {list(term.loss.shape)} for {IMAGES} images. "
            "Average it over the batch, to shape [] or [K]."
        )
    if term.measure is not None and getattr(term.measure, "shape", None) != term.loss.shape:
        raise UserError(f"{who} must give its measure as a tensor of the loss's shape, {list(term.loss.shape)}.")
    if wrong := [name for name, value in term.logs.items() if not isinstance(value, Tensor) or value.ndim > 1]:
        raise UserError(f"{who} must log '{wrong[0]}' as a tensor of shape [] or [K].")
    return term


def _package_of(cls: type) -> str:
    if cls.__module__.startswith("_ssltk_local"):
        return getattr(sys.modules.get(cls.__module__), "__file__", "a plugin file")
    return cls.__module__.partition(".")[0]
