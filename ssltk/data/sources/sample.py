"""The bundled sample: part of Fashion-MNIST, as it is or rendered in three synthetic styles."""

import io
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from ssltk.data.decoder import decode
from ssltk.data.records import Record
from ssltk.errors import UserError, unknown

NAMES = [f"sample:{name}/{split}" for name in ("fashion", "fashion-styles") for split in ("train", "val")]
STYLES = ("synthetic-plain", "synthetic-ink", "synthetic-outline")


def locate(name: str) -> tuple[Path, bool]:
    """The folder of shards, and whether to render them in styles."""
    if name not in NAMES:
        raise UserError(unknown("sample", name, NAMES))
    return Path(__file__).parent.parent / "fashion" / name.rpartition("/")[2], "styles" in name


def in_three_styles(records: Iterable[Record]) -> list[Record]:
    """Each image in one style, taken in turn, as if the set had come from three sources."""
    styled = []
    for index, record in enumerate(records):
        style, buffer = STYLES[index % len(STYLES)], io.BytesIO()
        grey = np.asarray(decode(record.content))[..., 0] / np.float32(255)
        Image.fromarray(_render(grey, style).round().astype(np.uint8)).save(buffer, "BMP")
        styled.append(replace(record, content=buffer.getvalue(), domain=style))
    return styled


def _render(grey: np.ndarray, style: str) -> np.ndarray:
    if style == "synthetic-ink":
        dark, light = (235, 225, 200), (20, 40, 110)
    elif style == "synthetic-outline":
        grey = np.minimum(2.5 * np.hypot(*np.gradient(grey)), 1)
        dark, light = (10, 40, 25), (240, 250, 200)
    else:
        dark, light = (0, 0, 0), (255, 255, 255)
    return np.array(dark) + grey[..., None] * (np.array(light) - np.array(dark))
