"""Any module from pixels to named outputs, as one ONNX file that is proven to agree with it."""

import json
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib.metadata import version
from importlib.util import find_spec
from io import StringIO
from typing import Any

import torch
from torch import Tensor, nn

from ssltk import console
from ssltk.commands.outputs import Output
from ssltk.contracts.synthetic import synthetic_batch
from ssltk.errors import UserError

PRODUCER, OPSET, TOLERANCE = "ssltk", 18, 1e-3
MOST_BYTES = 2**31 - 1
"""What protobuf, and so one ONNX file, can hold."""
_INSTEAD = "Use it from PyTorch, or teach it to a ResNet with ssltk train distill, and export that."

Runner = Callable[[Tensor], list[Tensor]]
"""From pixels to all the outputs."""


def check_installed() -> None:
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise UserError(f"export needs {', '.join(missing)}. In ssltk's clone, run: pip install '.[onnx]'")


def check_size(module: nn.Module) -> None:
    weight_bytes = sum(tensor.nbytes for tensor in module.state_dict().values())
    if weight_bytes > MOST_BYTES:
        raise UserError(f"the model has {weight_bytes / 1e9:.1f} GB of weights, and an ONNX file holds 2. {_INSTEAD}")


def write_onnx(
    output: Output,
    module: nn.Module,
    names: Sequence[str],
    shape: tuple[int, int, int],
    metadata: Mapping[str, Any],
    *,
    tolerances: Mapping[str, float] | None = None,
    shrink: Callable[[bytes], bytes] | None = None,
) -> None:
    """`module` takes pixels [batch, *shape] from 0 to 1, and gives a tuple with a tensor for each of `names`.

    Each value of `metadata` is stored as JSON. `tolerances` are shares of an output's largest value, for the outputs
    that magnify rounding. `shrink` is given the checked file, and answers for what it makes of it.
    """
    module = module.cpu().eval()
    check_size(module)
    channels, height, width = shape
    pixels = synthetic_batch(6, max(height, width), 0, channels=channels).pixels[..., :height, :width] / 255
    content = _converted(module, names, pixels[:2], metadata)
    difference = _compare(runner(content), module, names, [pixels[2:3], pixels[3:]], tolerances or {})
    console.say("checked", f"onnxruntime gives the model's outputs, to within {difference:.0e}")
    content = shrink(content) if shrink else content
    with output.writing() as draft:
        draft.write_bytes(content)


def runner(content: bytes) -> Runner:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It is read as onnxruntime loads.
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    with _refusing():
        session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    def run(pixels: Tensor) -> list[Tensor]:
        with _refusing():
            return [torch.from_numpy(found) for found in session.run(None, {"pixels": pixels.numpy()})]

    return run


def _converted(module: nn.Module, names: Sequence[str], example: Tensor, metadata: Mapping[str, Any]) -> bytes:
    import onnx

    try:
        with silenced(), torch.no_grad():
            program = torch.onnx.export(
                module,
                (example,),
                input_names=["pixels"],
                output_names=list(names),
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
    onnx.helper.set_model_props(proto, {name: json.dumps(value) for name, value in metadata.items()})
    return proto.SerializeToString()


@torch.no_grad()
def _compare(
    run: Runner, module: nn.Module, names: Sequence[str], batches: list[Tensor], tolerances: Mapping[str, float]
) -> float:
    """The largest difference from PyTorch, on other images and other batch sizes than the export saw."""
    largest = 0.0
    for pixels in batches:
        for name, expected, found in zip(names, module(pixels), run(pixels), strict=True):
            is_continuous, expected, found = expected.is_floating_point(), expected.float(), found.float()
            difference = float((expected - found).abs().max()) if expected.shape == found.shape else float("inf")
            if not difference <= tolerances.get(name, TOLERANCE) * expected.abs().max():
                problem = f"as ONNX the model gives other {name} (by {difference:.2g}), so nothing was written."
                raise UserError(f"{problem} It may draw random numbers, or keep state. {_INSTEAD}")
            largest = max(largest, difference * is_continuous)
    return largest


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors have no common base.
        raise UserError(f"onnxruntime cannot run this model ({_reason(error)}). {_INSTEAD}") from None


def _reason(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    if "data-dependent" in str(error):
        return "its code branches on the values of a tensor"
    return str(error).strip().partition("\n")[0][:300].rstrip(".")


@contextmanager
def silenced() -> Iterator[None]:
    """The exporter warns of its own insides, and prints whole graphs when it fails."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(StringIO()), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(disabled)
