"""Pictures as data URLs. No user's text is drawn: legends and captions are HTML, which shows any script."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from PIL import Image

MOST_POINTS_ON_A_CURVE = 400
UNKNOWN = "#c8c8c8"
# tab20, dark then light, with other colours for its greys, which would pass for UNKNOWN.
_GREYS = {14: "#1a237e", 15: "#ffd600"}
_PALETTE = [_GREYS.get(index, to_hex(colormaps["tab20"](index))) for index in (*range(0, 20, 2), *range(1, 20, 2))]


def colour(index: int) -> str:
    return UNKNOWN if index < 0 else _PALETTE[index % len(_PALETTE)]


def figure_url(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return _url(buffer, "png")


def picture_url(picture: Image.Image) -> str:
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=90)
    return _url(buffer, "jpeg")


def curves(series: Sequence[tuple[Sequence[float], Sequence[float]]], size: tuple[float, float] = (3.0, 1.8)) -> str:
    """Each series is its steps and its values. A long one is averaged over runs of neighbouring steps."""
    figure = Figure(figsize=size)
    axes = figure.add_axes((0.55 / size[0], 0.25 / size[1], 1 - 0.7 / size[0], 1 - 0.42 / size[1]))
    for index, pair in enumerate(series):
        runs = np.array_split(np.array(pair, dtype=float).T, min(len(pair[0]), MOST_POINTS_ON_A_CURVE))
        steps, values = np.array([run.mean(0) for run in runs]).T
        axes.plot(steps, values, color=colour(index), linewidth=1.2, marker="." if len(steps) < 20 else "")
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=7)
    axes.yaxis.get_offset_text().set_fontsize(7)
    axes.locator_params(nbins=4)
    return figure_url(figure)


def scatter(points: np.ndarray, groups: Sequence[int]) -> str:
    """Points of no group (-1) lie behind, small and grey. The fewer the others are, the larger they are drawn."""
    figure = Figure(figsize=(3.6, 3.6))
    axes = figure.add_axes((0, 0, 1, 1), frameon=False, xticks=[], yticks=[])
    known = np.array(groups) >= 0
    axes.scatter(points[~known, 0], points[~known, 1], c=UNKNOWN, s=5, linewidths=0)
    size = np.clip(4000 / max(known.sum(), 1), 9, 45)
    colours = [colour(group) for group in groups if group >= 0]
    x, y = points[known].T
    axes.scatter(x, y, c=colours, s=size, edgecolors="white", linewidths=size / 60, alpha=0.9)
    return figure_url(figure)


def _url(buffer: io.BytesIO, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
