"""The deployment that gives `embed`'s features and, from labelled images, `predict`'s answers."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssltk import console
from ssltk.commands.deployments.deployment import Deployment
from ssltk.commands.deployments.onnx_file import check_size
from ssltk.commands.embedder import embedding
from ssltk.commands.labels.fit import learn, pool_of
from ssltk.commands.labels.pool import Labelled
from ssltk.commands.settings import Settings
from ssltk.data.sources import Source
from ssltk.errors import OptionError, UserError, unknown
from ssltk.inference.domains import Means, less_nearest_mean
from ssltk.inference.forward import Tap

TOLERANCES = dict.fromkeys(("probabilities", "value", "interval"), 0.05)
"""What is learned from the features magnifies their rounding."""


class Deployed(nn.Module):
    """Pixels from 0 to 1 to features, as `embed` gives them, and then to answers, as `predict` does.

    `embed` aligns domains only when it is told to, so `means` may be for the answers alone.
    """

    means: Tensor | None

    def __init__(self, encoder: nn.Module, tap: Tap, means: Tensor | None, shown: bool, head: nn.Module | None) -> None:
        super().__init__()
        self.encoder, self.tap, self.shown, self.head = encoder, tap, shown, head
        self.register_buffer("means", means)

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        plain = self.tap.vectors(self.encoder(pixels))
        features = plain if self.means is None else less_nearest_mean(F.normalize(plain), self.means)
        answers = self.head(features) if self.head else ()
        return features if self.shown else plain, *(answers if isinstance(answers, tuple) else [answers])


def for_labels(
    settings: Settings, examples: Labelled | None, source: Source | None, layer: str, domain: str | None
) -> Deployment:
    if examples:
        examples.check(has_source=source is not None)
    first = next(filter(None, [*(examples.sources if examples else ()), source]), None)
    with embedding(settings, first, Tap(layer)) as embedder:
        model = embedder.model
        check_size(model.encoder)
        learned, means = (
            learn(embedder, pool_of(embedder, examples, source)) if examples else (None, embedder.stored_means)
        )
    subtracted = _means_to_subtract(settings, means, domain)
    module = Deployed(
        model.encoder, embedder.tap, subtracted, settings.data.align_domains, learned.module if learned else None
    )
    if not learned:
        return Deployment(model, module, ["features"], "features")
    summary = f"probabilities of {len(learned.classes):,} classes" if learned.classes else "a value with its interval"
    return Deployment(
        model,
        module,
        ["features", *learned.outputs],
        f"features and {summary}",
        learned.metadata,
        TOLERANCES,
        (lambda outputs: learned.decided(outputs[1:])) if learned.classes else None,
    )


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
