"""From one item of a dataset or a list to a record."""

import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from ssltk.data.records import Content, Record
from ssltk.data.sources import arrays
from ssltk.data.sources.tables import columns, label_lists
from ssltk.errors import UserError


@dataclass(frozen=True)
class Items:
    """Makes records of a dataset's items: an image, a tuple of an image and its label, or a dict."""

    name: str
    keys: Mapping[str, str] = field(default_factory=dict)
    """For items that are dicts, the key of each role."""
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    cells: Mapping[str, np.ndarray] = field(default_factory=dict)
    """What was given beside the images, by role."""
    flags: bool = False
    """Whether a list of labels is a 0 or 1 for each class."""

    def record(self, index: int, item: Any) -> Record:
        if self.keys:
            found = {role: item[key] for role, key in self.keys.items()}
        elif isinstance(item, tuple | list):
            found = dict(zip(("path", "mask" if item[1:] and is_mask(item[1]) else "label"), item, strict=False))
        else:
            found = {"path": item}
        content = _content(found.pop("path"), f"item {index} of {self.name}")
        mask = found.pop("mask", None)
        if self.flags:
            found = label_lists.marked(found)
        cells = {role: columns.by_name(self._plain(x, index), self.class_names.get(role)) for role, x in found.items()}
        cells |= arrays.cells_at(self.cells, index)
        cells["mask"] = as_mask(cells.get("mask", mask), f"the mask of item {index} of {self.name}")
        return columns.record_of(str(index), content, cells, self.name)

    def _plain(self, label: Any, index: int) -> Any:
        if isinstance(label, torch.Tensor | np.ndarray | np.generic):
            row = arrays.one_for_each(f"item {index} of {self.name}", "label", as_array(label)[None], 1)
            return arrays.cells_at({"label": row}, 0)["label"]
        if not isinstance(label, str | int | float | list | tuple | None):
            raise UserError(
                f"item {index} of {self.name} has a {type(label).__name__} as its label. "
                "Return the image alone, or with a number or a name."
            )
        return label


def is_image(value: Any) -> bool:
    if isinstance(value, np.ndarray | torch.Tensor):
        return value.ndim in (2, 3)
    return isinstance(value, Image.Image | bytes) or (isinstance(value, Mapping) and "bytes" in value)


def _content(image: Any, where: str) -> Content:
    if isinstance(image, Mapping) and "bytes" in image:
        image = image["bytes"] or image.get("path")
    if image is None:
        return b""
    if isinstance(image, bytes):
        return image
    if isinstance(image, str | os.PathLike):
        return Path(image)
    if isinstance(image, Image.Image):
        return _from_pillow(ImageOps.exif_transpose(image))
    if is_image(image):
        return arrays.bands_last(as_array(image))
    shape = f" of shape {list(image.shape)}" if hasattr(image, "shape") else ""
    raise UserError(
        f"{where} is a {type(image).__name__}{shape}. Give one image: Pillow's, an array, a tensor or a path."
    )


def as_mask(mask: Any, where: str) -> Content | None:
    if isinstance(mask, Image.Image) and mask.mode == "P":  # Its values are the palette's indices.
        file = io.BytesIO()
        mask.save(file, "PNG", compress_level=1)
        return file.getvalue()
    if isinstance(mask, Image.Image):
        return np.array(mask)
    return None if mask is None else _content(mask, where)


def _from_pillow(image: Image.Image) -> Content:
    if image.has_transparency_data:  # As an array, its alpha would pass for a band.
        file = io.BytesIO()
        image.convert("RGBA").save(file, "PNG", compress_level=0)
        return file.getvalue()
    keeps_its_values = image.mode in ("L", "RGB", "F") or image.mode.startswith("I")
    return arrays.bands_last(np.array(image if keeps_its_values else image.convert("RGB")))


def as_array(values: Any) -> np.ndarray:
    if not isinstance(values, torch.Tensor):
        return np.asarray(values)
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def is_mask(value: Any) -> bool:
    return isinstance(value, Image.Image) or sum(side > 1 for side in getattr(value, "shape", ())) > 1
