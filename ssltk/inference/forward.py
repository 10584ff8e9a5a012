"""The one loop that runs a model over framed images, and what it keeps of the layers."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import groupby, islice
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ssltk.contracts.batch import to_floats
from ssltk.contracts.context import no_such_layer
from ssltk.errors import UserError
from ssltk.hardware.cores import share_cores
from ssltk.hardware.devices import moved, within_memory
from ssltk.inference.framing import Framed
from ssltk.inference.model import Model


class Tap(NamedTuple):
    """A layer, and what becomes of its map: "average" or "max" pools it, to about `pool_to` values if that is given."""

    layer: str = "features"
    pool: str = "average"
    """Or "none", which keeps a vector for each patch."""
    pool_to: int | None = None

    def vectors(self, layers: dict[str, Tensor], frame: Sequence[int] = (1, 1)) -> Tensor:
        """[images, dim], or [images, rows, columns, dim] by patch. `frame` is the images' height and width."""
        if self.layer not in layers:
            raise no_such_layer(self.layer, layers)
        layer = layers[self.layer].float()
        if self.pool == "none":
            return self._by_patch(layer, layers, frame)
        if layer.ndim == 2:
            return layer
        maps = layer if layer.ndim == 4 else rearrange(layer, "b n c -> b c n 1")
        places = max((self.pool_to or 0) / maps.shape[1], 1)
        side = round(math.sqrt(places)) if layer.ndim == 4 else round(places)
        pooling = F.adaptive_max_pool2d if self.pool == "max" else F.adaptive_avg_pool2d
        return pooling(maps, (min(side, maps.shape[2]), min(side, maps.shape[3]))).flatten(1)

    def example(self, model: Model) -> Tensor:
        return self.vectors(model.example, (model.framing.height, model.framing.width))

    def _by_patch(self, layer: Tensor, layers: dict[str, Tensor], frame: Sequence[int]) -> Tensor:
        if layer.ndim == 4:
            return rearrange(layer, "b c h w -> b h w c")
        count = layers.get("patches", layer).shape[1]
        grids = [tuple(other.shape[2:]) for other in layers.values() if other.ndim == 4]
        rows = max(round(math.sqrt(count * frame[0] / frame[1])), 1)
        for height, width in [*reversed(grids), (rows, round(rows * frame[1] / frame[0]))]:
            # A transformer's stages begin with its class token and its registers.
            if layer.ndim == 3 and height * width == count and 0 <= layer.shape[1] - count <= 16:
                return rearrange(layer[:, -count:], "b (h w) c -> b h w c", h=height)
        raise UserError(f"the layer '{self.layer}' is no grid of patches: its shape is {list(layer.shape[1:])}.")


Output = tuple[Model, Tap]
Augment = Callable[[Tensor], list[Tensor]]
"""From a batch of pixels, on the device, to some altered copies of it."""


def forward(
    outputs: Sequence[Output],
    images: Iterable[Framed],
    augment: Augment | None = None,
    needs: Callable[[Model, list[Framed]], bool] = lambda model, batch: True,
) -> Iterator[tuple[list[Framed], dict[Output, Tensor]]]:
    """Each batch with its vectors, in float32 on the CPU. With `augment` they are [images, 1 + copies, ...].

    The models share a device and a framing. One that `needs` no image of a batch is not run on it. A GPU works on one
    batch while the next is gathered and the last is used. Stages that a model has in common with the first run once.
    """
    models = list(dict.fromkeys(model for model, _ in outputs))
    running: _Running | None = None

    @cache
    def shared_stage(model: Model) -> str | None:
        only_features = all(tap.layer == "features" for owner, tap in outputs if owner is model)
        return model.shared_stage(models[0]) if only_features and model is not models[0] else None

    for batch in _batches(images, models):
        share_cores()
        pixels = torch.stack([image.pixels for image in batch])
        pixels = pixels.pin_memory() if models[0].device.type == "cuda" else pixels
        finished = running and running.finish()
        wanted = [(model, tap) for model, tap in outputs if needs(model, batch)]
        has_first = any(model is models[0] for model, _ in wanted)
        jobs: dict[Model, list[_Job]] = {}
        for model, tap in wanted:
            stage = shared_stage(model) if has_first else None
            jobs.setdefault(models[0] if stage else model, []).append(_Job(model, tap, stage))
        running = _Running(batch, jobs, moved(pixels, models[0].device), augment)
        if finished:
            yield finished
    if running:
        yield running.finish()


class _Job(NamedTuple):
    model: Model
    tap: Tap
    after: str | None
    """The stage of another model from which this one carries on."""


class _Running:
    """A batch that the device has been given. `jobs` are by the model that sees the pixels."""

    def __init__(
        self, batch: list[Framed], jobs: dict[Model, list[_Job]], pixels: Tensor, augment: Augment | None
    ) -> None:
        self.batch, self.jobs, self.augmented = batch, jobs, augment is not None
        floats = to_floats(pixels)
        self.versions = [floats, *(augment(floats) if augment else [])]
        self.vectors = {model: self._run(model) for model in jobs}

    def finish(self) -> tuple[list[Framed], dict[Output, Tensor]]:
        results: dict[Output, Tensor] = {}
        for model, by_output in self.vectors.items():
            found = {output: vectors.cpu() for output, vectors in by_output.items()}
            if model.precision == "fp16" and not all(vectors.isfinite().all() for vectors in found.values()):
                found = {output: vectors.cpu() for output, vectors in self._run(model, exactly=True).items()}
            results |= found
        return self.batch, results

    def _run(self, model: Model, exactly: bool = False) -> dict[Output, Tensor]:
        jobs = self.jobs[model]
        by_version = zip(*(_tapped(model, jobs, pixels, exactly) for pixels in self.versions), strict=True)
        pairs = zip(jobs, by_version, strict=True)
        return {(x.model, x.tap): torch.stack(found, dim=1) if self.augmented else found[0] for x, found in pairs}


def _tapped(model: Model, jobs: list[_Job], pixels: Tensor, exactly: bool) -> list[Tensor]:
    def of_part(part: Tensor) -> list[Tensor]:
        layers = {model: model(part, exactly)}
        for other, _, stage in jobs:
            if stage and other not in layers:
                layers[other] = {"features": other.after(stage, layers[model][stage], exactly)}
        return [job.tap.vectors(layers[job.model], part.shape[-2:]) for job in jobs]

    def in_parts(size: int) -> list[Tensor]:
        return [torch.cat(parts) for parts in zip(*map(of_part, pixels.split(size)), strict=True)]

    try:
        vectors, model.batch_size = within_memory(in_parts, model.batch_size)
    except torch.OutOfMemoryError:
        size = " x ".join(map(str, pixels.shape[-2:]))
        fix = 'Choose a smaller model or views.size, or set train.device="cpu".'
        raise UserError(f"one image of {size} px does not fit in the device's memory. {fix}") from None
    return vectors


def _batches(images: Iterable[Framed], models: list[Model]) -> Iterator[list[Framed]]:
    for _, alike in groupby(images, key=lambda image: image.pixels.shape):
        while batch := list(islice(alike, min(model.batch_size for model in models))):
            yield batch
