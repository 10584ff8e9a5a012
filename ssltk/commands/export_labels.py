"""The deployment that gives `embed`'s features and, from labelled images, `predict`'s answers."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssltk import console
from ssltk.commands.deployment import Deployment
from ssltk.commands.embedder import embedding
from ssltk.commands.labelled import check_labels, learn
from ssltk.commands.onnx_file import check_size
from ssltk.commands.settings import Settings
from ssltk.data.sources import Source
from ssltk.errors import OptionError, UserError, unknown
from ssltk.inference.domains import Means, less_nearest_mean
from ssltk.inference.forward import Tap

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


def for_labels(settings: Settings, examples: Source | None, layer: str, domain: str | None) -> Deployment:
    if examples:
        check_labels(examples)
    with embedding(settings, examples, Tap(layer)) as embedder:
        check_size(embedder.model.encoder)
        learned = learn(embedder, examples) if examples else None
    means = _means_to_subtract(settings, learned.means if learned else embedder.stored_means, domain)
    module = Deployed(embedder.model.encoder, embedder.tap, means, learned.classifier if learned else None)
    if not learned:
        return Deployment(embedder.model, module, module.outputs, "features")
    summary = f"features and probabilities of {len(learned.classes):,} classes"
    return Deployment(embedder.model, module, module.outputs, summary, {"classes": learned.classes}, TOLERANCES)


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
