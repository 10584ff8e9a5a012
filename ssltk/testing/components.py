"""The checks of augmentations, view generators, encoders and evaluators."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from einops import repeat
from torch import Tensor

from ssltk.contracts.batch import Discrete, Layout, View
from ssltk.contracts.context import Context
from ssltk.contracts.evaluator import Features, Tile
from ssltk.contracts.step import Step
from ssltk.contracts.terms import Head
from ssltk.encoders.export import export
from ssltk.errors import UserError
from ssltk.evaluation.measurement import scores_of
from ssltk.evaluation.results import numbers_of
from ssltk.hookspecs import hookimpl
from ssltk.testing.replaying import check_on_a_gpu
from ssltk.testing.trial import (
    IMAGES,
    NAMES,
    SIZE,
    SUBJECT,
    Trial,
    advance,
    batch_at,
    expect,
    graph_breaks,
    registry_with,
)


def check_augmentation(cls: type, **options: Any) -> None:
    """Its draws follow the generator, `apply` is pure and treats each image alone, and what it declares is true."""
    with _refusals(cls):
        recipe = Trial(registry_with("augmentation", cls), {}).recipe()
        augmentation = recipe.build_augmentation(SUBJECT, options, Context(size=SIZE))
    batch = batch_at(0)
    drawn, again = (augmentation.draw(batch, torch.Generator().manual_seed(0)) for _ in range(2))
    for name, value in drawn.items():
        expect(value.shape[:1] == (IMAGES,), cls, f"draw must give '{name}' one row for each image.")
        expect(value.equal(again[name]), cls, f"'{name}' ignores the generator. Pass generator= to every random call.")
    _check_layout(cls, augmentation.predictable, drawn)
    pixels = batch.pixels / 255
    changed = augmentation.apply(pixels, drawn)
    untouched = pixels.equal(batch.pixels / 255) and all(value.equal(again[name]) for name, value in drawn.items())
    expect(untouched, cls, "apply changes its arguments. Work on a copy.")
    _check_pixels(cls, changed, SIZE)
    expect(changed.equal(augmentation.apply(pixels, drawn)), cls, "apply is random. Move every random choice to draw.")
    alone = augmentation.apply(pixels[-1:], {name: value[-1:] for name, value in drawn.items()})
    expect(alone.allclose(changed[-1:], atol=1e-4), cls, "an image's result depends on the rest of the batch.")
    augmentations = {"crop": {}, SUBJECT: options}
    check_on_a_gpu(cls, Trial(recipe.registry, {"views": {"augmentations": augmentations}}))


def check_view_generator(cls: type, **options: Any) -> None:
    """Its views follow the generator, and match its `sizes`, `layouts` and `groups`."""
    with _refusals(cls):
        recipe = Trial(registry_with("view_generator", cls), {"views": {"name": SUBJECT, **options}}).recipe()
        generator = recipe.views.build(Context(NAMES, recipe.build_augmentation))
    sizes = getattr(generator, "sizes", None)
    expect(sizes, cls, "set self.sizes to each view's name and side.")
    views, again = (generator(batch_at(0), torch.Generator().manual_seed(0)) for _ in range(2))
    expect(views.keys() == generator.sizes.keys(), cls, f"it makes {list(views)}, but self.sizes has {sizes}.")
    for name, view in views.items():
        expect(isinstance(view, View), cls, f"wrap the view '{name}' in ssltk.View.")
        _check_pixels(cls, view.pixels, generator.sizes[name])
        expect(view.pixels.equal(again[name].pixels), cls, f"'{name}' ignores the generator. Pass it to every draw.")
        _check_layout(cls, generator.layouts.get(name, {}), view.parameters)
    for group in generator.groups:
        alike = len({generator.sizes.get(name) for name in group} | {generator.sizes.get(group[0], 0)}) == 1
        expect(alike, cls, f"the group {group} must name views of one size.")
    recipe.registry.add(SimpleNamespace(ssltk_heads=hookimpl(lambda: {"any": _AnyViews})), "ssltk.testing")
    check_on_a_gpu(cls, Trial(recipe.registry, {"views": {"name": SUBJECT, **options}, "head": {"name": "any"}}))


class _AnyViews(Head):
    replayable = True

    def forward(self, step: Step) -> Tensor:
        return torch.stack([step.features(view).square().mean() for view in step.views]).sum()


def check_encoder(cls: type, *, size: int = SIZE, **options: Any) -> None:
    """It trains, in bf16 too, compiles without a graph break, and its export gives the same features."""
    changes = {"encoder": {"name": SUBJECT, **options}, "views": {"size": size}}
    trial = Trial(registry_with("encoder", cls), changes)
    with _refusals(cls), tempfile.TemporaryDirectory() as folder:
        for dtype in (torch.bfloat16, torch.float32):
            with replace(trial, dtype=dtype).trainer() as trainer:
                expect(advance(trainer, 2)[-1]["loss"].isfinite(), cls, f"its features are not finite in {dtype}.")
        encoder, context = trainer.objective.encoder, trial.rehearsed().context
        export(encoder, Path(folder) / "encoder", context, trial.recipe().encoder.options)
    check_on_a_gpu(cls, trial)
    breaks = graph_breaks(encoder, torch.rand(2, 3, size, size))
    expect(not breaks, cls, f"torch.compile breaks the graph: {'; '.join(breaks)}.")


def check_evaluator(cls: type, **options: Any) -> None:
    """It gives finite numbers that fit in JSON, the same each time, and leaves the shared features as they were."""
    with _refusals(cls):
        recipe = Trial(registry_with("evaluator", cls), {"evaluators": {SUBJECT: options}}).recipe()
        evaluator = recipe.evaluators[SUBJECT].build(Context(NAMES, size=SIZE, layers={"features": (8,)}))
        train, val = _features(120, evaluator.train_copies), _features(60, evaluator.val_copies)
        scores = scores_of(evaluator, train, val)
    untouched = train.vectors.equal(_features(120, 0).vectors) and val.vectors.equal(_features(60, 0).vectors)
    expect(untouched, cls, "it changes the features, which other evaluators share. Work on a copy.")
    expect(numbers_of(scores), cls, f"score must return a dict with at least one finite number, not {scores}.")
    same = json.dumps(scores) == json.dumps(scores_of(evaluator, train, val))
    expect(same, cls, "two calls give different scores. Seed whatever is random.")
    figure = evaluator.figure(train, val)
    expect(figure is None or hasattr(figure, "savefig"), cls, "figure must return a matplotlib Figure, or None.")


@contextmanager
def _refusals(cls: type) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise AssertionError(f"{cls.__name__}: a run would refuse it: {error}") from None


def _check_pixels(cls: type, pixels: Tensor, size: int) -> None:
    shape = (IMAGES, 3, size, size)
    expect(pixels.shape == shape, cls, f"the pixels have the shape {list(pixels.shape)}, not {list(shape)}.")
    in_range = pixels.dtype == torch.float32 and pixels.min() >= -1e-5 and pixels.max() <= 1 + 1e-5
    expect(in_range, cls, "pixels must stay float32 from 0 to 1. Clamp them; the encoder does the normalising.")


def _check_layout(cls: type, layout: Layout, parameters: dict[str, Tensor]) -> None:
    for name, kind in layout.items():
        expect(name in parameters, cls, f"it declares '{name}' predictable, but does not draw it.")
        value = parameters[name]
        if isinstance(kind, Discrete):
            fits = (
                value.ndim == 1
                and not value.is_floating_point()
                and value.min() >= 0
                and value.long().max() < kind.size
            )
            expect(fits, cls, f"'{name}' is declared {kind}, so draw it as [batch] integers below {kind.size}.")
        else:
            expect(
                value[0].numel() == kind.size, cls, f"'{name}' is declared {kind}, so draw it as [batch, {kind.size}]."
            )


def _features(count: int, copies: int) -> Features:
    generator, rows = torch.Generator().manual_seed(count), torch.arange(count)
    labels, domains = rows % len(NAMES.classes), rows % len(NAMES.domains)
    vectors = torch.randn(count, 8, generator=generator) + 2 * torch.eye(8)[labels]
    augmented = vectors[:, None] + 0.1 * torch.randn(count, copies, 8, generator=generator) if copies else None
    label_sets = torch.eye(len(NAMES.classes), dtype=torch.int8)[labels]
    features = Features(vectors, labels, domains, NAMES.classes, NAMES.domains, label_sets, augmented)
    masks = torch.randint(2, (count, 2, 2), generator=generator)
    patches = (torch.randn(count, 2, 2, 8, generator=generator) + 2 * torch.eye(8)[masks]).half()
    masks = repeat(masks.byte(), "b h w -> b (h 4) (w 4)")
    pixels = repeat(128 * masks, "b h w -> b 3 h w")
    tiles = tuple((Tile(*parts),) for parts in zip(patches, pixels, masks, strict=True))
    return replace(features, tiles=tiles, mask_names=("0", "1"))
