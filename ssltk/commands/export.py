"""`ssltk export`: the encoder, and a classifier if there are labels, as one ONNX file that is proven to agree."""

import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib.metadata import version
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssltk import console
from ssltk.commands.embedder import Embedder, embedding
from ssltk.commands.labelled import Learned, check_labels, learn
from ssltk.commands.outputs import Output
from ssltk.commands.settings import Settings
from ssltk.contracts.synthetic import synthetic_batch
from ssltk.data.sources import Source
from ssltk.errors import OptionError, UserError, unknown
from ssltk.inference.card import ModelName
from ssltk.inference.domains import Means, less_nearest_mean
from ssltk.inference.forward import Tap
from ssltk.inference.model import Model
from ssltk.recipe.reader import Overrides

PRODUCER, OPSET, TOLERANCE = "ssltk", 18, 1e-3
MOST_BYTES = 2**31 - 1
"""What protobuf, and so one ONNX file, can hold."""
_INSTEAD = "Use it from PyTorch, or teach it to a ResNet with ssltk train distill, and export that."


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
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise UserError(f"export needs {', '.join(missing)}. In ssltk's clone, run: pip install '.[onnx]'")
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
    weight_bytes = sum(tensor.nbytes for tensor in model.encoder.state_dict().values())
    if weight_bytes > MOST_BYTES:
        raise UserError(f"the model has {weight_bytes / 1e9:.1f} GB of weights, and an ONNX file holds 2. {_INSTEAD}")
    learned = learn(embedder, examples) if examples else None
    means = _means_to_subtract(embedder.settings, learned.means if learned else embedder.stored_means, domain)
    deployed = Deployed(model.encoder.cpu(), embedder.tap, means, learned.classifier if learned else None).eval()
    size, channels = model.encoder.size, model.channels
    pixels = synthetic_batch(6, size, 0, channels=channels).pixels / 255
    content = _converted(deployed, pixels[:2], _metadata(model, learned))
    difference = _compare(content, deployed, [pixels[2:3], pixels[3:]])
    with output.writing() as draft:
        draft.write_bytes(content)

    console.say("checked", f"onnxruntime gives the model's outputs, to within {difference:.0e}")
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


def _metadata(model: Model, learned: Learned | None) -> dict[str, str]:
    """What a caller needs to prepare images and to read the answer. Each value is JSON."""
    entries: dict[str, Any] = {"framing": model.framing.as_json()}
    if model.bands.ranges:
        entries["bands"] = model.bands.as_json()
    if learned:
        entries["classes"] = learned.classes
    return {name: json.dumps(value) for name, value in entries.items()}


def _converted(deployed: Deployed, example: Tensor, metadata: dict[str, str]) -> bytes:
    import onnx

    try:
        with _silenced(), torch.no_grad():
            program = torch.onnx.export(
                deployed,
                (example,),
                input_names=["pixels"],
                output_names=deployed.outputs,
                dynamic_shapes=({0: "batch"},),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise UserError(f"ONNX cannot hold this model ({_reason(error)}). {_INSTEAD}") from None
    assert program
    proto = program.model_proto
    graph = proto.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        del part.metadata_props[:]  # The exporter's stack traces name the user's folders.
    proto.producer_name, proto.producer_version = PRODUCER, version("ssltk")
    onnx.helper.set_model_props(proto, metadata)
    return proto.SerializeToString()


@torch.no_grad()
def _compare(content: bytes, deployed: Deployed, batches: list[Tensor]) -> float:
    """The largest difference from PyTorch, on other images and other batch sizes than the export saw."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It is read as onnxruntime loads.
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    try:
        session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        answers = [session.run(deployed.outputs, {"pixels": pixels.numpy()}) for pixels in batches]
    except Exception as error:  # onnxruntime's errors have no common base.
        raise UserError(f"onnxruntime cannot run this model ({_reason(error)}). {_INSTEAD}") from None
    largest = 0.0
    for pixels, answer in zip(batches, answers, strict=True):
        wanted = [deployed(pixels)[0]]
        if deployed.classifier:  # It magnifies the features' rounding, so it is given the features that ONNX found.
            wanted.append(deployed.classifier(torch.from_numpy(answer[0])).softmax(1))
        for name, expected, found in zip(deployed.outputs, wanted, answer, strict=True):
            same_shape = expected.shape == found.shape
            difference = float((expected - torch.from_numpy(found)).abs().max()) if same_shape else float("inf")
            if not difference <= TOLERANCE * expected.abs().max():
                problem = f"as ONNX the model gives other {name} (by {difference:.2g}), so nothing was written."
                raise UserError(f"{problem} It may draw random numbers, or keep state. {_INSTEAD}")
            largest = max(largest, difference)
    return largest


def _reason(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    if "data-dependent" in str(error):
        return "its code branches on the values of a tensor"
    return str(error).strip().partition("\n")[0][:300].rstrip(".")


@contextmanager
def _silenced() -> Iterator[None]:
    """The exporter warns of its own insides, and prints whole graphs when it fails."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(StringIO()), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(disabled)
