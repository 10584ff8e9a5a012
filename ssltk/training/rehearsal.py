"""One small step on made-up images, which turns a bad combination into a message before any data is decoded."""

import copy
import inspect
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ssltk.contracts.batch import Batch, View
from ssltk.contracts.step import Step
from ssltk.contracts.terms import Term
from ssltk.errors import OptionError, UserError, under
from ssltk.made_up import made_up_batch
from ssltk.training.assembly import Method
from ssltk.training.objective import Weighted
from ssltk.training.resolution import reduced, reduced_side

IMAGES = 13
"""An unlikely number of parts, so that a loss left as one value for each image is noticed."""


@dataclass(frozen=True)
class Findings:
    reads_labels: bool


def rehearse(method: Method, canvas: int, device: torch.device) -> Findings:
    """Also sizes the multipliers, and freezes the parameters that get no gradient, which DDP would wait for."""
    objective = method.objective
    before = {name: copy.deepcopy(value) for name, value in objective.state_dict().items() if not _is_lazy(value)}
    domain_count = objective.domain_count
    batch = made_up_batch(IMAGES, canvas, domain_count).to(device)
    with under("views"):
        views = method.views(batch, torch.Generator().manual_seed(0))
        _check_views(views, method, len(batch))
    step = Step(objective, views, batch.labels, batch.domains, torch.tensor(0.5, device=device))
    losses = []
    for weighted in objective.terms:
        with under(weighted.key):
            losses.append(_checked(weighted, weighted(step), domain_count).loss)
    total = torch.stack([loss.sum() for loss in losses]).sum()
    if total.requires_grad:
        total.backward()
    if all(parameter.grad is None for parameter in objective.encoder.parameters()):
        raise OptionError("encoder", "no gradient reaches it, so training would change nothing. Freeze less of it.")
    for parameter in objective.parameters():
        if not _is_lazy(parameter):
            parameter.requires_grad_(parameter.grad is not None)
    with torch.no_grad():
        for weighted in objective.terms:
            with under(weighted.key):
                weighted.criterion.after_step(step)
    for share in set(method.resolution) - {1}:
        _try_reduced(method, reduced(views, share), batch, share)
    objective.zero_grad()
    objective.load_state_dict(before, strict=False)
    for weighted, loss in zip(objective.terms, losses, strict=True):
        weighted.weight.fit(loss.shape)
    return Findings(step.read_labels)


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


def _check_views(views: dict, method: Method, count: int) -> None:
    shapes = {name: tuple(view.pixels.shape) for name, view in views.items()}
    promised = {name: (count, 3, size, size) for name, size in method.views.sizes.items()}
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
    return inspect.getfile(cls) if cls.__module__.startswith("_ssltk_local") else cls.__module__.partition(".")[0]


def _is_lazy(value: object) -> bool:
    return isinstance(value, nn.UninitializedParameter | nn.UninitializedBuffer)
