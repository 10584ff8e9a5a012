"""The features of several encoders for the same images, each encoder with its own framing."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ssltk.contracts.batch import Batch
from ssltk.contracts.context import Context
from ssltk.data.sources import Source
from ssltk.data.unreadable import Skipped
from ssltk.errors import UserError
from ssltk.inference.cache import Cache
from ssltk.inference.domains import aligned_table, domain_means
from ssltk.inference.features import FeatureTable, extract
from ssltk.inference.forward import Augment, Output, Tap
from ssltk.views.geometric import Crop, Flip

Key = tuple[str, Tap]
"""An encoder's name in the results, and one of its taps."""
Tables = Mapping[Key, Sequence[FeatureTable]]
"""The fitting set's table and, if there is one, `val`'s."""


def read_set(
    outputs: Mapping[Key, Output], source: Source, limit: int, skipped: Skipped, cache: Cache, copies: int = 0
) -> dict[Key, FeatureTable]:
    """The first output settles which images there are. Models that read images alike share one pass over them."""
    passes: dict[object, dict[Key, Output]] = defaultdict(dict)
    for key, (model, tap) in outputs.items():
        passes[model.framing, model.bands][key] = model, tap
    tables: dict[Key, FeatureTable] = {}
    for wanted in passes.values():
        total, augment = min(source.count_images(), limit), _random_copies(copies) if copies else None
        found = extract(list(wanted.values()), source.sample(limit), skipped, cache, total=total, augment=augment)
        tables |= {key: found[output] for key, output in wanted.items()}
    first = tables[next(iter(outputs))]
    return {key: _with_rows_of(first, table, key[0]) for key, table in tables.items()}


def aligned(sets: Sequence[FeatureTable]) -> list[FeatureTable]:
    """By the fitting set's means."""
    means = domain_means(sets[0].vectors, sets[0].domains)
    return [aligned_table(table, means) for table in sets]


def _random_copies(count: int) -> Augment:
    """The same crops for every method, so that alignments and augmented probes can be compared between runs."""
    generator = torch.Generator().manual_seed(0)

    def augment(pixels: Tensor) -> list[Tensor]:
        batch, context = Batch.of(pixels), Context(size=pixels.shape[-1])
        crop, flip = Crop(context, scale=(0.4, 1.0)), Flip(context)
        return [flip(crop(pixels, batch, generator)[0], batch, generator)[0] for _ in range(count)]

    return augment


def _with_rows_of(wanted: FeatureTable, found: FeatureTable, name: str) -> FeatureTable:
    if found.keys == wanted.keys:
        return found
    rows = {key: row for row, key in enumerate(found.keys)}
    if missing := next((record for record in wanted.records if record.key not in rows), None):
        raise UserError(f"{missing.name} cannot be read for {name}, so the encoders would be scored on other images.")
    return found.take([rows[key] for key in wanted.keys])
