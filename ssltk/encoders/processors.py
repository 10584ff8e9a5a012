"""A transformers image processor in the terms of timm's config, and back."""

import math
from typing import Any

import numpy as np
from PIL import Image
from timm.data import create_transform

from ssltk.errors import UserError

PROCESSOR = "preprocessor_config.json"
MOST_DIFFERENCE = 0.03
"""Of the spread of the processor's pixels. Libraries resize a little differently."""


def config_of(processor: Any, channels: int, name: str) -> dict[str, Any]:
    """Some processors have steps of their own, so the result is compared with the processor on a picture."""
    try:
        config = _framing(processor, channels) | _normalisation(processor, channels)
        followed = channels != 3 or _difference(processor, config) < MOST_DIFFERENCE
    except (AttributeError, KeyError, TypeError, ValueError, RuntimeError):
        followed = False
    if not followed:
        raise UserError(
            f"the {type(processor).__name__} of {name} does more than resize, crop and normalise, so ssltk cannot "
            "follow it. Use timm's copy of the model, or wrap it in an nn.Module that takes pixels from 0 to 1."
        )
    return config


def as_processor(config: dict[str, Any]) -> dict[str, Any]:
    """The content of preprocessor_config.json. BiT's processor has every step, and no other."""
    _, height, width = config["input_size"]
    high, wide = int(height / config["crop_pct"]), int(width / config["crop_pct"])
    return {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": high} if config["crop_mode"] == "center" else {"height": high, "width": wide},
        "crop_size": {"height": height, "width": width},
        "resample": Image.Resampling[config["interpolation"].upper()].value,
        "image_mean": list(config["mean"]),
        "image_std": list(config["std"]),
        "do_convert_rgb": len(config["mean"]) == 3,
    }


def _framing(processor: Any, channels: int) -> dict[str, Any]:
    size = {key: side for key, side in dict(processor.size).items() if side}
    mode = "center" if "shortest_edge" in size else "squash"
    resized = (size["shortest_edge"],) * 2 if mode == "center" else (size["height"], size["width"])
    shape, share = resized, getattr(processor, "crop_pct", None)
    if getattr(processor, "do_center_crop", False):
        shape = processor.crop_size["height"], processor.crop_size["width"]
    if share and shape[0] >= 384:  # ConvNeXt's processor squashes large frames.
        mode, share = "squash", 1.0
    if not share:
        share = shape[0] / resized[0]
        if int(shape[0] / share) < resized[0]:
            share = math.nextafter(share, 0)
    interpolation = Image.Resampling(processor.resample).name.lower()
    return {"input_size": (channels, *shape), "crop_pct": share, "crop_mode": mode, "interpolation": interpolation}


def _normalisation(processor: Any, channels: int) -> dict[str, tuple[float, ...]]:
    white = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    return {key: tuple((np.resize(x, channels) / white).tolist()) for key, x in (("mean", mean), ("std", std))}


def _difference(processor: Any, config: dict[str, Any]) -> float:
    down, across = np.mgrid[0:1:300j, 0:1:400j]
    picture = Image.fromarray((255 * np.dstack([down, across, down * across])).round().astype(np.uint8))
    theirs, ours = processor(picture, return_tensors="pt")["pixel_values"][0], create_transform(**config)(picture)
    return float((ours - theirs).std() + (ours - theirs).mean().abs()) / float(theirs.std())
