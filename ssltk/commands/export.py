"""`ssltk export`: the encoder, and what was learned from any labels, as one ONNX file that is proven to agree."""

import os
from pathlib import Path
from typing import Any

from ssltk import console
from ssltk.commands.deployment import Deployment
from ssltk.commands.export_dense import for_dense
from ssltk.commands.export_labels import for_labels
from ssltk.commands.onnx_file import check_installed, write_onnx
from ssltk.commands.outputs import Output
from ssltk.commands.settings import Settings
from ssltk.hardware.cores import using_cores
from ssltk.inference.card import ModelName
from ssltk.recipe.reader import Overrides


def export(
    model: ModelName,
    out: str | os.PathLike[str],
    labelled: Any = None,
    *,
    layer: str = "features",
    domain: str | None = None,
    normal: Any = None,
    false_alarms: float = 0.05,
    overrides: Overrides = (),
) -> Path:
    """Write an ONNX model from `pixels` to `features` and, given `labelled` images, to `probabilities`.

    For a model that aligns domains, `domain` names the one that the images will come from.
    Labelled images with masks give `segment`'s mask instead, and `normal` images the score of `anomalies`.
    """
    check_installed()
    output = Output.checked(out, ".onnx", "export")
    settings = Settings(model, overrides, precision="fp32")
    examples = None if labelled is None else settings.open(labelled, labelled=True)
    dense = for_dense(settings, examples, normal, false_alarms, layer != "features" or domain is not None)
    deployment = dense or for_labels(settings, examples, layer, domain)
    with using_cores(settings.train.threads):
        _write(output, deployment)
    return output.path


def _write(output: Output, deployment: Deployment) -> None:
    module, shape = deployment.module, deployment.shape
    write_onnx(output, module, deployment.outputs, shape, deployment.all_metadata, tolerances=deployment.tolerances)
    pixels = f"pixels [batch, {', '.join(map(str, shape))}], 0 to 1"
    console.say("wrote", f"{output.path}: from {pixels}, to {deployment.summary}")
