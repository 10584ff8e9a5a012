"""`export --int8`: a smaller ONNX file, which is refused unless it gives the answers that float32 does."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ssltk import console
from ssltk.commands.deployments.deployment import Deployment
from ssltk.commands.deployments.onnx_file import runner, silenced
from ssltk.contracts.batch import to_floats
from ssltk.errors import UserError

MOST_CHANGED, LEAST_COSINE = 0.01, 0.99
MOST_IMAGES, IMAGES_TO_CALIBRATE = 500, 16
IN_FLOAT = (0, 0.25, 0.5)
"""The shares of the layers to leave in float32, in turn: the first convolutions, or the largest outliers."""
SMOOTHING = 0.5


def quantised(content: bytes, deployment: Deployment, images: Sequence[Tensor]) -> bytes:
    """From the float32 file, and framed images. The first few set the scales, and all of them check the result."""
    import onnx

    expected, model = _answers(content, deployment, images), onnx.load_from_string(content)
    layers, calibration = _layers(model), [to_floats(x[None]) for x in images[:IMAGES_TO_CALIBRATE]]
    worst_first = layers if layers and layers[0].op_type == "Conv" else _smoothed(model, layers, calibration)
    if not worst_first:
        raise UserError("this model has no convolutions or token layers to quantise. Leave out --int8.")
    for share in IN_FLOAT:
        kept = int(share * len(worst_first))
        smaller = _quantise(model, worst_first[kept:], calibration)
        changed = _changed(expected, _answers(smaller, deployment, images), deployment)
        what = "answers" if deployment.answers else f"images' features or values by over {1 - LEAST_COSINE:.0%}"
        layers_kept = f"{kept} of {len(worst_first)} layers in float32"
        result = f"{changed:.1%} of the {what}, on {len(images):,} images, with {layers_kept}"
        if changed <= MOST_CHANGED:
            console.say("int8", f"{len(smaller) / 1e6:.1f} MB, from {len(content) / 1e6:.1f}. It changes {result}")
            return smaller
    raise UserError(
        f"int8 changes {result}, so nothing was written. Leave out --int8, or give more labels, which make the answers "
        "steadier, or make the model small with ssltk train distill."
    )


def _answers(content: bytes, deployment: Deployment, images: Sequence[Tensor]) -> list[list[Tensor]]:
    """One image at a time, since in a batch they would share their scales."""
    run, found = runner(content), []
    with console.progress("int8", len(images)) as advance:
        for image in images:
            outputs = run(to_floats(image[None]))
            found.append([deployment.answers(outputs)] if deployment.answers else outputs)
            advance(1)
    return found


def _changed(expected: list[list[Tensor]], found: list[list[Tensor]], deployment: Deployment) -> float:
    """Without labels, features must keep their direction, and a value must stay within a tenth of its interval."""
    before, after = ([torch.cat(column) for column in zip(*rows, strict=True)] for rows in (expected, found))
    if deployment.answers:
        differs = before[0] != after[0]
        return float((differs.any(1) if differs.ndim == 2 else differs).float().mean())
    if "interval" in deployment.outputs:
        old, new = (x[deployment.outputs.index("interval")] for x in (before, after))
        return float((~((old - new).abs()[:, 0] <= 0.1 * old.diff()[:, 0])).float().mean())
    return float((~(F.cosine_similarity(before[0], after[0]) >= LEAST_COSINE)).float().mean())


def _layers(model: Any) -> list[Any]:
    """The convolutions after the first, or the products with a matrix: whichever hold more weights."""
    shapes = {x.name: tuple(x.dims) for x in model.graph.initializer}
    nodes = [x for x in model.graph.node if x.op_type in ("Conv", "MatMul") and x.input[1] in shapes]
    convolutions = [x for x in nodes if x.op_type == "Conv"][1:]
    products = [x for x in nodes if x.op_type == "MatMul" and len(shapes[x.input[1]]) == 2]
    return max(convolutions, products, key=lambda some: sum(np.prod(shapes[x.input[1]]) for x in some))


def _smoothed(model: Any, products: list[Any], calibration: list[Tensor]) -> list[Any]:
    """The layers, with the largest outliers first. Those on pooled features, as a classifier's, are left out.

    A transformer's outliers lie in a few channels. As in SmoothQuant (Xiao et al., 2023), the weights share them.
    """
    import onnx
    from onnx import helper, numpy_helper

    weights, outliers = {x.name: x for x in model.graph.initializer}, {}
    for node, sizes in zip(products, _inputs(model, products, calibration), strict=True):
        if sizes is None:
            continue
        matrix, (largest, typical) = numpy_helper.to_array(weights[node.input[1]]), sizes
        scales = largest.clip(1e-5) ** SMOOTHING / np.abs(matrix).max(1).clip(1e-5) ** (1 - SMOOTHING)
        names = [f"{node.name}.{part}" for part in ("weights", "scales", "smoothed")]
        model.graph.initializer.extend(map(numpy_helper.from_array, (matrix * scales[:, None], 1 / scales), names))
        place = [x.name for x in model.graph.node].index(node.name)
        model.graph.node.insert(place, helper.make_node("Mul", [node.input[0], names[1]], names[2:], names[2]))
        node.input[:] = names[2], names[0]
        outliers[node.name] = float((largest / scales).max() / max((typical / scales).mean(), 1e-12))
    used = {name for node in model.graph.node for name in node.input}
    kept = [onnx.TensorProto.FromString(x.SerializeToString()) for x in model.graph.initializer if x.name in used]
    del model.graph.initializer[:], model.graph.value_info[:]
    model.graph.initializer.extend(kept)
    return sorted((node for node in products if node.name in outliers), key=lambda node: -outliers[node.name])


def _inputs(model: Any, layers: list[Any], calibration: list[Tensor]) -> Iterator[tuple[np.ndarray, np.ndarray] | None]:
    """For each layer, the largest and the mean size of each channel of its input."""
    from onnx import ValueInfoProto

    names, count = list(dict.fromkeys(node.input[0] for node in layers)), len(model.graph.output)
    model.graph.output.extend(ValueInfoProto(name=name) for name in names)
    run = runner(model.SerializeToString())
    del model.graph.output[count:]
    sizes: dict[str, list[Tensor]] = {name: [] for name in names}
    for pixels in calibration:
        for name, values in zip(names, run(pixels)[count:], strict=True):
            if values.ndim > 2:
                values = values.abs().flatten(0, -2)
                sizes[name].append(torch.stack([values.amax(0), values.mean(0)]))
    for node in layers:
        found = torch.stack(sizes[node.input[0]]).numpy() if sizes[node.input[0]] else None
        yield None if found is None else (found[:, 0].max(0), found[:, 1].mean(0))


def _quantise(model: Any, layers: list[Any], calibration: list[Tensor]) -> bytes:
    """Convolutions get fixed scales, and products find theirs as they run: each is what onnxruntime does fastest.

    The weights take seven bits, since eight overflow on processors without VNNI.
    """
    import onnx
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = ({"pixels": pixels.numpy()} for pixels in calibration)

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.feeds, None)

    names, every = [node.name for node in layers], [node.name for node in model.graph.node]
    with tempfile.TemporaryDirectory() as scratch, silenced():
        before, after = Path(scratch, "before.onnx"), Path(scratch, "after.onnx")
        onnx.save(model, before)
        options: dict[str, Any] = {"per_channel": True, "reduce_range": True}
        if layers[0].op_type == "Conv":
            between = model.graph.node[every.index(names[0]) : every.index(names[-1])]
            names += [node.name for node in between if node.op_type in ("Add", "Relu", "MaxPool")]
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(
                before, after, Reader(), nodes_to_quantize=names, activation_type=unsigned, **options
            )
        else:
            quantization.quantize_dynamic(before, after, ["MatMul"], nodes_to_quantize=names, **options)
        smaller = onnx.load(after)
    smaller.producer_name, smaller.producer_version = model.producer_name, model.producer_version
    return smaller.SerializeToString()
