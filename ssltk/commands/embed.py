"""`ssltk embed` and `ssltk.load`: every image's features, pooled or by patch."""

import os
from typing import Any, NamedTuple

import numpy as np

from ssltk import console
from ssltk.commands.embedder import embedding
from ssltk.commands.outputs import Output
from ssltk.commands.settings import Settings
from ssltk.contracts.encoder import Encoder
from ssltk.errors import UserError
from ssltk.inference.card import ModelName
from ssltk.inference.features import FeatureTable
from ssltk.inference.forward import Tap
from ssltk.inference.framing import patch_boxes
from ssltk.recipe.reader import Overrides


class Embedding(NamedTuple):
    keys: np.ndarray
    """[images]: the path relative to the source, the key in the shard, or the row."""
    features: np.ndarray
    """[images, dim], float32."""


class Patches(NamedTuple):
    keys: np.ndarray
    features: np.ndarray
    """[images, rows, columns, dim], float32."""
    boxes: np.ndarray
    """[images, rows, columns, 4]: each patch's left, top, right and bottom, as shares of its image's sides."""


class LoadedModel:
    """What `ssltk.load` gives. It builds the network once for each way of reading and framing images."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @property
    def encoder(self) -> Encoder:
        """The network, in eval mode: from pixels between 0 and 1 to its named layers."""
        return self.settings.load(None).encoder

    def features(self, source: Any, layer: str = "features") -> Embedding:
        """As `ssltk.embed` gives them."""
        found = self.table(source, layer)
        return Embedding(np.array(found.keys), found.vectors.numpy())

    def patches(self, source: Any, layer: str = "patches", size: int | tuple[int, int] | None = None) -> Patches:
        """Given a `size`, or a height and a width, each whole image is stretched to that, and none is cropped."""
        frame = (size, size) if isinstance(size, int) else size
        if frame is not None and (len(frame) != 2 or not all(isinstance(side, int) and side > 0 for side in frame)):
            raise UserError(f"the size is {size}. Give a number of pixels, or a height and a width.")
        images = self.settings.open(source)
        with embedding(self.settings, images, Tap(layer, "none"), frame and (frame[0], frame[1])) as embedder:
            found = embedder.embed_source(images)
        assert found.windows is not None
        boxes = patch_boxes(found.windows, *found.vectors.shape[1:3])
        return Patches(np.array(found.keys), found.vectors.numpy(), boxes.numpy())

    def table(self, source: Any, layer: str) -> FeatureTable:
        images = self.settings.open(source)
        with embedding(self.settings, images, Tap(layer)) as embedder:
            return embedder.align(embedder.embed_source(images), embedder.stored_means)[0]


def load(model: ModelName, overrides: Overrides = ()) -> LoadedModel:
    """A run, an export, a timm name or a module, with `.features(source)` and `.patches(source)`."""
    return LoadedModel(Settings(model, overrides, precision="fp32"))


def embed(
    model: ModelName,
    source: Any,
    out: str | os.PathLike[str] | None = None,
    *,
    layer: str = "features",
    overrides: Overrides = (),
) -> Embedding:
    """Embed a source's images. `out` names a file for the arrays `keys` and `features`."""
    output = None if out is None else Output.checked(out, ".npz", "embed")
    found = load(model, overrides).table(source, layer)
    result = Embedding(np.array(found.keys), found.vectors.numpy())
    if output:
        arrays: dict[str, Any] = result._asdict()
        if any(record.path for record in found.records):
            arrays["paths"] = np.array([record.path or record.key for record in found.records])
        with output.writing() as draft, draft.open("wb") as stream:
            np.savez(stream, **arrays)
        console.say("wrote", f"{output.path}: {len(found):,} keys, features of {found.vectors.shape[1]:,} values")
    return result
