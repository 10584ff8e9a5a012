"""The pages of `segment` and `anomalies`: images, each beside itself under its mask or its heat map."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image, ImageColor
from torch import Tensor

from ssltk.data.bands import Bands
from ssltk.data.records import Record
from ssltk.data.resize import resized, size_of
from ssltk.inference.tiling import Box, Size
from ssltk.report.html import render
from ssltk.report.plots import colour, picture_url

SHOWN, SIDE, OPACITY = 48, 360, 0.5


class LeastSure:
    """Small pictures of the images whose masks are least sure, put together from their tiles."""

    def __init__(self, bands: Bands) -> None:
        self.bands = bands
        self.kept: list[tuple[float, str, Image.Image, Image.Image]] = []

    def sketch(self, size: Size) -> Image.Image:
        return Image.new("RGB", _shown_size(size))

    def paste(self, sketch: Image.Image, size: Size, box: Box, pixels: Tensor) -> None:
        left, top, right, bottom = (round(x * sketch.size[axis % 2] / size[axis % 2]) for axis, x in enumerate(box))
        sketch.paste(_picture(pixels, self.bands).resize((max(right - left, 1), max(bottom - top, 1))), (left, top))

    def offer(self, name: str, sureness: float, sketch: Image.Image, classes: np.ndarray) -> None:
        small = Image.fromarray(classes).resize(sketch.size, Image.Resampling.NEAREST)
        self.kept = sorted([*self.kept, (sureness, name, sketch, small)], key=lambda entry: entry[0])[:SHOWN]


def masks_page(
    source: str, shown: LeastSure, names: Sequence[str], iou: Mapping[str, float], miou: float | None
) -> str:
    figures = []
    for sureness, name, picture, classes in shown.kept:
        classes.putpalette([part for index in range(len(names)) for part in ImageColor.getrgb(colour(index))])
        overlay = Image.blend(picture, classes.convert("RGB"), OPACITY)
        figures.append(_figure(name, f"mean confidence {sureness:.0%}", picture, overlay))
    legend = [(f"{name}: {iou[name]:.0%}" if name in iou else name, colour(index)) for index, name in enumerate(names)]
    summary = "The masks allow no fair test, so the IoU is unknown."
    if miou is not None:
        summary = f"Expect a mean IoU of {miou:.1%}, by cross-validation. Each class's stands beside its colour."
    order = f"The {len(figures)} least sure masks, of which the first are those most worth correcting."
    return render(
        "overlays.html", title=f"Masks of {source}", summary=summary, order=order, legend=legend, figures=figures
    )


def heat_page(
    source: str, shown: Sequence[tuple[Record, float, np.ndarray]], bands: Bands, usual: float, facts: Mapping[str, Any]
) -> str:
    """`usual` is the heat at a good image's hottest place. Colour begins below it, and is full at three times that."""
    figures = []
    for record, score, heat in sorted(shown, key=lambda entry: -entry[1]):
        image = bands.load(record.content, SIDE)
        picture = _picture(resized(image, *_shown_size(size_of(image)), "bilinear").permute(2, 0, 1), bands)
        stretched = np.asarray(Image.fromarray(heat).resize(picture.size, Image.Resampling.BICUBIC))
        level = ((stretched / max(usual, 1) - 0.5) / 2.5).clip(0, 1)
        colours = Image.fromarray(colormaps["autumn_r"](level, bytes=True)[..., :3])
        overlay = Image.composite(colours, picture, Image.fromarray((180 * np.minimum(3 * level, 1)).astype(np.uint8)))
        detail = f"score {score:.2f}" + ", flagged" * bool(score > facts["threshold"])
        figures.append(_figure(record.path or record.key, detail, picture, overlay))
    summary = "{flagged:,} of {images:,} images are flagged, for a score over {threshold:.2f}. ".format_map(facts)
    summary += f"Expect that of {facts['false_alarms']:.1%} of good images."
    if facts["auroc"] is not None:
        summary += f" AUROC by image is {facts['auroc']:.1%}."
    order = f"The {len(figures)} oddest images. All share one scale, from yellow to red."
    return render(
        "overlays.html", title=f"Anomalies in {source}", summary=summary, order=order, legend=[], figures=figures
    )


def _shown_size(size: Size) -> Size:
    return max(round(SIDE * size[0] / max(size)), 1), max(round(SIDE * size[1] / max(size)), 1)


def _picture(pixels: Tensor, bands: Bands) -> Image.Image:
    return Image.fromarray(bands.picture(pixels).permute(1, 2, 0).to(torch.uint8).numpy())


def _figure(name: str, detail: str, picture: Image.Image, overlay: Image.Image) -> dict[str, Any]:
    return {"name": name, "detail": detail, "urls": [picture_url(picture), picture_url(overlay)]}
