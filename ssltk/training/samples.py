"""What a run does with its images besides training on them."""

from collections.abc import Callable, Iterator
from itertools import islice

import torch
from torch import Tensor

from ssltk.contracts.batch import Batch, View, to_floats
from ssltk.contracts.encoder import Encoder
from ssltk.contracts.terms import Scatter
from ssltk.data.bands import Bands
from ssltk.data.sources import Source
from ssltk.data.units import inherited_bands
from ssltk.data.unreadable import Skipped
from ssltk.errors import UserError, under
from ssltk.hardware import distributed
from ssltk.hardware.precision import autocast
from ssltk.inference.card import recorded_bands
from ssltk.inference.model import Model
from ssltk.recipe.resolved import Recipe
from ssltk.training.objective import Objective
from ssltk.training.trainer import Trainer

VALIDATION_IMAGES, STATISTICS_IMAGES, SCATTER_IMAGES = 2048, 1024, 512
Sample = Callable[[int], Batch]
"""Gives a fixed choice of at most so many images."""


def shuffled_rows(count: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


def bands_of(recipe: Recipe, source: Source) -> Bands:
    with under("encoder"):
        recorded = recorded_bands(recipe.starts(), recipe.teachers())
    with under("data.train"):
        return inherited_bands(recorded, source, recipe.data)


@torch.no_grad()
def prepare_terms(objective: Objective, images: Batch, device: torch.device) -> None:
    for term in objective.terms:
        batches = (images.take(rows).to(device) for rows in torch.arange(len(images)).split(64))
        with under(term.key), autocast(device, objective.dtype):
            term.criterion.prepare(batches)


@torch.no_grad()
def calibrate_terms(objective: Objective, sample: Sample, device: torch.device) -> None:
    def batches() -> Iterator[Batch]:
        images = sample(VALIDATION_IMAGES)
        yield from (images.take(rows).to(device) for rows in torch.arange(len(images)).split(64))

    for term in objective.terms:
        with under(term.key), autocast(device, objective.dtype):
            term.criterion.calibrate(batches())


def finished_encoder(objective: Objective, source: Source, bands: Bands, skipped: Skipped) -> Encoder:
    """The encoder to export. It may first fit something of its own to some images, framed as for evaluation."""
    encoder = objective.encoder
    device = next(encoder.parameters()).device

    def batches() -> Iterator[Tensor]:
        records = source.sample(STATISTICS_IMAGES, labelled_first=False)
        framed = (image.pixels for image in Model(encoder, bands).frame(records, skipped))
        while batch := list(islice(framed, 8 if device.type == "cpu" else 64)):
            yield to_floats(torch.stack(batch).to(device))

    with autocast(device, objective.dtype):
        return encoder.finished(batches())


def plateau_check(trainer: Trainer, sample: Sample, batch_size: int) -> Callable[[], dict[str, float]]:
    """It watches the head's loss alone, since an adversary's is not meant to fall."""
    images = sample(VALIDATION_IMAGES)
    share = min(batch_size, len(images)) // distributed.processes()
    if share < 2:
        raise UserError("the plateau schedule needs at least two validation images a process.")
    size = share * distributed.processes()
    order = shuffled_rows(len(images))[: len(images) // size * size]
    batches = [images.take(rows[distributed.own_rows(share)]) for rows in order.split(size)]

    def check() -> dict[str, float]:
        with trainer.inspecting(batches) as steps:
            losses = [trainer.objective.terms[0](step).loss.sum() for step in steps]
        loss = distributed.average(torch.stack(losses).mean()).item()
        trainer.schedule.plateau.observe(loss)
        return {"validation_loss": loss}

    return check


def augmented(trainer: Trainer, sample: Sample, batch_size: int) -> Iterator[Tensor]:
    """Every view's pixels, batch by batch, as training would see them."""
    images, generator = sample(STATISTICS_IMAGES), torch.Generator().manual_seed(0)
    for rows in shuffled_rows(len(images)).tensor_split(max(len(images) // min(batch_size, 256), 1)):
        for view in trainer.views(images.take(rows).to(trainer.device), generator).values():
            yield view.pixels


def illustrations(trainer: Trainer, sample: Sample) -> tuple[dict[str, View], list[Scatter]]:
    """Some augmented views, and what the terms want drawn."""
    images = sample(SCATTER_IMAGES)
    views: dict[str, View] = {}
    parts: dict[str, list[Scatter]] = {}
    with trainer.inspecting(images.take(rows) for rows in shuffled_rows(len(images)).split(64)) as steps:
        for step in steps:
            views = views or dict(step.views)
            for term in trainer.objective.terms:
                if scatter := term.criterion.scatter(step):
                    parts.setdefault(term.key, []).append(scatter)
            if not parts:
                break
    return views, [_joined(scatters) for scatters in parts.values()]


def _joined(scatters: list[Scatter]) -> Scatter:
    points, groups = torch.cat([x.points for x in scatters]), torch.cat([x.groups for x in scatters])
    return Scatter(scatters[0].title, points.cpu(), groups.cpu(), scatters[0].names)
