"""`ssltk export`: the encoder, and what was learned from any labels, as one ONNX file that is proven to agree."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from ssltk import console
from ssltk.commands.deployments.dense import for_dense
from ssltk.commands.deployments.deployment import Deployment
from ssltk.commands.deployments.int8 import MOST_IMAGES, quantised
from ssltk.commands.deployments.labels import for_labels
from ssltk.commands.deployments.onnx_file import check_installed, write_onnx
from ssltk.commands.labels.fit import open_with_domains
from ssltk.commands.labels.pool import Labelled
from ssltk.commands.outputs import Output
from ssltk.commands.settings import Settings
from ssltk.data.sources import Source
from ssltk.data.unreadable import Skipped
from ssltk.errors import UserError
from ssltk.evaluation.dense import has_masks
from ssltk.hardware.cores import using_cores
from ssltk.inference.card import ModelName
from ssltk.inference.model import Model
from ssltk.recipe.reader import Overrides


def export(
    model: ModelName,
    out: str | os.PathLike[str],
    labelled: Any = None,
    *,
    source: Any = None,
    int8: bool = False,
    layer: str = "features",
    domain: str | None = None,
    normal: Any = None,
    false_alarms: float = 0.05,
    overrides: Overrides = (),
) -> Path:
    """Write an ONNX model from `pixels` to `features` and, given `labelled` images, to `predict`'s answers.

    `source` is `predict`'s: more images to learn from, and to check `int8` on.
    For a model that aligns domains, `domain` names the one that the images will come from.
    Labelled images with masks give `segment`'s mask instead, and `normal` images the score of `anomalies`.
    """
    check_installed()
    output = Output.checked(out, ".onnx", "export")
    settings = Settings(model, overrides, precision="fp32")
    examples = None if labelled is None else Labelled.open(settings, labelled)
    images = None if source is None else open_with_domains(settings, source, examples)
    sources = [*filter(None, [images]), *(examples.sources if examples else ())]
    if int8 and not sources and not examples:
        raise UserError("--int8 is checked on your own images. Give some with --labelled or --source.")
    if images and not examples and not int8:
        raise UserError("--source gives images to learn from beside labels, or to check --int8 on. Add --labelled.")
    for_classes = layer != "features" or domain is not None or (images is not None and not int8)
    opened = examples.sources if examples else []
    # Rounding steers a segmenter's training, so it learns in the precision that `segment` would.
    for_places = Settings(model, overrides) if has_masks(opened) else settings
    dense = for_dense(for_places, labelled, opened, normal, false_alarms, for_classes)
    deployment = dense or for_labels(settings, examples, images, layer, domain)
    with using_cores(settings.train.threads):
        _write(output, deployment, _to_check(deployment.model, sources, settings) if int8 else None)
    return output.path


def _to_check(model: Model, sources: list[Source], settings: Settings) -> list[Tensor]:
    """A sample of distinct framed images, in an order that has nothing to do with their classes."""
    found: dict[bytes, Tensor] = {}
    for source in sources:
        if room := MOST_IMAGES - len(found):
            framed = model.frame(source.sample(room, labelled_first=False), Skipped(settings.data.max_skipped))
            found |= {image.digest: image.pixels for image in framed}
    return [found[digest] for digest in sorted(found)]


def _write(output: Output, deployment: Deployment, to_check: list[Tensor] | None) -> None:
    module, shape, metadata = deployment.module, deployment.shape, deployment.all_metadata
    shrink = None if to_check is None else partial(quantised, deployment=deployment, images=to_check)
    write_onnx(output, module, deployment.outputs, shape, metadata, tolerances=deployment.tolerances, shrink=shrink)
    pixels = f"pixels [batch, {', '.join(map(str, shape))}], 0 to 1"
    console.say("wrote", f"{output.path}: from {pixels}, to {deployment.summary}")
