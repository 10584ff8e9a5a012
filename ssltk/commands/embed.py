"""`ssltk embed`: every image's features."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ssltk import console, files
from ssltk.commands.opening import Model, open_model
from ssltk.data.opening import open_source
from ssltk.data.records import Record
from ssltk.data.skipping import Skipped
from ssltk.errors import UserError
from ssltk.evaluation.extraction import Extracted, Tap, extract, frame
from ssltk.recipe.reading import Overrides


class Embedding(NamedTuple):
    keys: np.ndarray
    """[images]: the path relative to the source, or the key in the shard."""
    features: np.ndarray
    """[images, dim], float32."""


def embed(
    model: str | Path,
    source: str | Path,
    out: str | Path | None = None,
    *,
    layer: str = "features",
    overrides: Overrides = (),
) -> Embedding:
    """Embed a source with a run folder or a timm model. `out` names a file for the arrays `keys` and `features`."""
    if out is not None and (Path(out).suffix != ".npz" or Path(out).is_dir()):
        raise UserError(f"{out} must be a file whose name ends in .npz.")
    if out is not None:
        files.check_writable(Path(out))
    opened = open_model(model, overrides)
    found = embed_source(opened, str(source), layer)
    embedding = Embedding(np.array([record.key for record in found.records]), found.plain(Tap(layer)).numpy())
    if out is not None:
        packed = {"paths": np.array([x.path or x.key for x in found.records])} if found.records[0].path else {}
        with files.replacing(Path(out)) as draft, draft.open("wb") as stream:
            np.savez(stream, allow_pickle=False, **embedding._asdict(), **packed)
        console.say("wrote", f"{out}: {len(embedding.keys):,} keys, features of {embedding.features.shape[1]:,} values")
    return embedding


def embed_source(model: Model, images: str, layer: str) -> Extracted:
    source, skipped = open_source(images, "flat"), Skipped(model.recipe.data.max_skipped)
    found = embed_records(model, source.records(), layer, skipped, source.census.count if source.counted else None)
    console.say("images", str(source))
    for name, reason in skipped.reasons.items():
        console.say("skipped", f"{name} ({reason})")
    return found


def embed_records(
    model: Model, records: Iterable[Record], layer: str, skipped: Skipped, total: int | None
) -> Extracted:
    model.context.layer_shape(layer)
    encoder = model.encoders[0]
    return extract([encoder], frame(records, encoder.framing(model.context.size), skipped), [Tap(layer)], total=total)
