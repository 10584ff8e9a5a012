"""`ssltk embed`: every image's features."""

import os
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ssltk import console, files
from ssltk.commands.domains import align, stored_means
from ssltk.commands.features import Embedder
from ssltk.commands.opening import ModelName, load_model, open_images, read_settings
from ssltk.commands.outputs import checked_output
from ssltk.recipe.reader import Overrides


class Embedding(NamedTuple):
    keys: np.ndarray
    """[images]: the path relative to the source, the key in the shard, or the row."""
    features: np.ndarray
    """[images, dim], float32."""


def embed(
    model: ModelName,
    source: Any,
    out: str | os.PathLike[str] | None = None,
    *,
    layer: str = "features",
    overrides: Overrides = (),
) -> Embedding:
    """Embed a source's images. `out` names a file for the arrays `keys` and `features`."""
    file = None if out is None else checked_output(out, ".npz", _is_embedding)
    recipe = read_settings(model, overrides)
    images = open_images(model, recipe, source)
    loaded = load_model(model, recipe, images)
    with Embedder(loaded, layer) as embedder:
        found = embedder.embed_source(images)
    align(loaded, found, stored_means(loaded, layer))
    embedding = Embedding(np.array(found.keys), found.vectors.numpy())
    if file:
        arrays: dict[str, Any] = embedding._asdict()
        if any(record.path for record in found.records):
            arrays["paths"] = np.array([record.path or record.key for record in found.records])
        with files.replacing(file, _is_embedding) as draft, draft.open("wb") as stream:
            np.savez(stream, **arrays)
        console.say("wrote", f"{file}: {len(found.records):,} keys, features of {found.vectors.shape[1]:,} values")
    return embedding


def _is_embedding(file: Path) -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            return set(archive.namelist()) - {"paths.npy"} == {"keys.npy", "features.npy"}
    except (OSError, zipfile.BadZipFile):
        return False
