"""The deployments that give `segment`'s masks and the scores of `anomalies`."""

from dataclasses import asdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssltk import console
from ssltk.commands.dense.masked import learn_masks
from ssltk.commands.dense.normal import check_share, learn_normal, mvtec_split
from ssltk.commands.deployments.deployment import Deployment
from ssltk.commands.settings import Settings
from ssltk.data.sources import Source
from ssltk.errors import UserError
from ssltk.evaluation.dense import has_classes, has_masks
from ssltk.hardware.cores import using_cores
from ssltk.inference.framing import Framing
from ssltk.inference.patch_reader import PatchReader
from ssltk.tasks.anomalies import Detector
from ssltk.tasks.segmenter import Segmenter


class DeployedSegmenter(nn.Module):
    """It takes a tile at its own size, and stretches it to the encoder's frame by two matrices."""

    down: Tensor
    across: Tensor
    values: Tensor

    def __init__(self, reader: PatchReader, segmenter: Segmenter, tile: Framing, values: Tensor) -> None:
        super().__init__()
        self.encoder, self.segmenter, self.patches = reader.model.encoder, segmenter, reader.of_layers
        self.eight_bits = not reader.model.bands.ranges
        self.register_buffer("down", _stretching(tile.height, reader.frame[0]))
        self.register_buffer("across", _stretching(tile.width, reader.frame[1]).T.contiguous())
        self.register_buffer("values", values)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        if self.eight_bits:  # Pillow and torch round after each axis, and the model notices a level.
            framed = _levels(self.down @ _levels(255 * pixels @ self.across)) / 255
        else:
            framed = (self.down @ pixels @ self.across).clamp(0, 1)
        probabilities = self.segmenter(self.patches(self.encoder(framed)), pixels)
        return self.values[probabilities.argmax(1)], probabilities


class DeployedDetector(nn.Module):
    def __init__(self, reader: PatchReader, detector: Detector) -> None:
        super().__init__()
        self.encoder, self.detector, self.patches = reader.model.encoder, detector, reader.of_layers

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scores, maps = self.detector(self.patches(self.encoder(pixels)))
        return scores, scores > self.detector.threshold, maps


def for_dense(
    settings: Settings, labelled: Any, opened: list[Source], normal: Any, false_alarms: float, other_options: bool
) -> Deployment | None:
    """None without masks or good images. `opened` are `labelled`'s sources, and `other_options` a classifier's."""
    if normal is not None:
        if labelled is not None or other_options:
            raise UserError("an anomaly detector learns from the good images alone. Give --normal without the rest.")
        check_share(false_alarms)
        return _for_normal(settings, settings.open(mvtec_split(normal, "train"), labelled=True), false_alarms)
    if not has_masks(opened):
        return None
    if has_classes(opened):
        console.say("note", 'the classes are exported, and not the masks. For those, set data.layout="flat"')
        return None
    if other_options:
        raise UserError("these images have masks, and a segmenter takes no layer, domain or source. Leave it out.")
    return _for_masks(settings, opened[0] if len(opened) == 1 else settings.open(labelled, labelled=True))


def _for_masks(settings: Settings, examples: Source) -> Deployment:
    with using_cores(settings.train.threads):
        learned = learn_masks(settings, examples)
    tiler, legend = learned.tiler, learned.legend
    tile, values = Framing(tiler.tiling.height, tiler.tiling.width), torch.tensor(legend.values)
    values = values if values.ndim == 1 else torch.arange(len(values))
    module = DeployedSegmenter(tiler.reader, learned.segmenter, tile, values)
    summary = f"a mask and probabilities of {len(legend.values):,} classes"
    metadata = {"framing": _whole(tile), "classes": legend.names, "tiling": asdict(tiler.tiling)}
    # Rounding may change the class of a pixel between two, so the probabilities answer for the mask.
    tolerances = {"mask": 1.0, "probabilities": 0.05}
    outputs = ["mask", "probabilities"]
    return Deployment(tiler.model.in_frame(tile), module, outputs, summary, metadata, tolerances, lambda x: x[0])


def _for_normal(settings: Settings, good: Source, false_alarms: float) -> Deployment:
    with using_cores(settings.train.threads):
        learned = learn_normal(settings, good, false_alarms)
    model, module = learned.reader.model, DeployedDetector(learned.reader, learned.detector)
    metadata = {"framing": _whole(model.framing), "threshold": learned.detector.threshold}
    outputs, tolerances = ["score", "flagged", "heat_map"], {"score": 0.01, "flagged": 1.0, "heat_map": 0.02}
    return Deployment(model, module, outputs, "a score, a flag and a heat map", metadata, tolerances, lambda x: x[1])


def _whole(framing: Framing) -> dict[str, object]:
    others = {name: value for name, value in framing.as_json().items() if name != "size"}
    return {"height": framing.height, "width": framing.width, **others}


def _levels(values: Tensor) -> Tensor:
    return values.round().clamp(0, 255)


def _stretching(before: int, after: int) -> Tensor:
    """[after, before]: Pillow's bicubic filter along one axis, which ONNX's runtimes do not all have."""
    return F.interpolate(torch.eye(before)[None, None], (after, before), mode="bicubic", antialias=True)[0, 0]
