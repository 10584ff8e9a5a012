"""`ssltk export`: the encoder, and a classifier if there are labels, as one ONNX file that is proven to agree."""

import os
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssltk import console
from ssltk.commands.embedder import Embedder, embedding
from ssltk.commands.labelled import Learned, check_labels, learn
from ssltk.commands.onnx_file import check_installed, check_size, write_onnx
from ssltk.commands.outputs import Output
from ssltk.commands.settings import Settings
from ssltk.data.sources import Source
from ssltk.errors import OptionError, UserError, unknown
from ssltk.inference.card import ModelName
from ssltk.inference.domains import Means, less_nearest_mean
from ssltk.inference.forward import Tap
from ssltk.inference.model import Model
from ssltk.recipe.reader import Overrides

TOLERANCES = {"probabilities": 0.05}
"""A classifier magnifies the features' rounding."""


class Deployed(nn.Module):
    """Pixels from 0 to 1 to features, as `embed` gives them, and then to probabilities, as `predict` does."""

    means: Tensor | None

    def __init__(self, encoder: nn.Module, tap: Tap, means: Tensor | None, classifier: nn.Module | None) -> None:
        super().__init__()
        self.encoder, self.tap, self.classifier = encoder, tap, classifier
        self.register_buffer("means", means)
        self.outputs = ["features", "probabilities"] if classifier else ["features"]

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        features = self.tap.vectors(self.encoder(pixels))
        if self.means is not None:
            features = less_nearest_mean(F.normalize(features), self.means)
        return (features, self.classifier(features).softmax(1)) if self.classifier else (features,)


def export(
    model: ModelName,
    out: str | os.PathLike[str],
    labelled: Any = None,
    *,
    layer: str = "features",
    domain: str | None = None,
    overrides: Overrides = (),
) -> Path:
    """Write an ONNX model from `pixels` to `features` and, given `labelled` images, to `probabilities`.

    For a model that aligns domains, `domain` names the one that the images will come from.
    """
    check_installed()
    output = Output.checked(out, ".onnx", "export")
    settings = Settings(model, overrides, precision="fp32")
    examples = None if labelled is None else settings.open(labelled, labelled=True)
    if examples:
        check_labels(examples)
    with embedding(settings, examples, Tap(layer)) as embedder:
        _export(embedder, examples, domain, output)
    return output.path


def _export(embedder: Embedder, examples: Source | None, domain: str | None, output: Output) -> None:
    model = embedder.model
    check_size(model.encoder)
    learned = learn(embedder, examples) if examples else None
    means = _means_to_subtract(embedder.settings, learned.means if learned else embedder.stored_means, domain)
    deployed = Deployed(model.encoder, embedder.tap, means, learned.classifier if learned else None)
    size, channels = model.encoder.size, model.channels
    write_onnx(
        output, deployed, deployed.outputs, (channels, size, size), _metadata(model, learned), tolerances=TOLERANCES
    )
    outputs = "features" + (f" and probabilities of {len(learned.classes):,} classes" if learned else "")
    console.say("wrote", f"{output.path}: from pixels [batch, {channels}, {size}, {size}], 0 to 1, to {outputs}")


def _means_to_subtract(settings: Settings, means: Means, domain: str | None) -> Tensor | None:
    if not means:
        if settings.data.align_domains:
            problem = "the model has no means stored for this layer. Give labelled images with domains."
            raise OptionError("data.align_domains", problem)
        if domain is not None:
            raise UserError(f"the domain '{domain}' is named, and this model does not align domains. Leave it out.")
        return None
    if domain is None:
        if len(means) > 1:
            console.say("note", "ONNX gets no domain, so each image loses the nearest mean. --domain NAME fixes one")
        return torch.tensor(list(means.values()))
    if domain not in means:
        raise UserError(unknown("domain", domain, means))
    return torch.tensor([means[domain]])


def _metadata(model: Model, learned: Learned | None) -> dict[str, Any]:
    """What a caller needs to prepare images and to read the answer."""
    entries: dict[str, Any] = {"framing": model.framing.as_json()}
    if model.bands.ranges:
        entries["bands"] = model.bands.as_json()
    if learned:
        entries["classes"] = learned.classes
    return entries
