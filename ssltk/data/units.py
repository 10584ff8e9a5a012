"""Reading a set as a model read its own images: the same bands, in the same range and units."""

from dataclasses import replace

import numpy as np

from ssltk.data import survey
from ssltk.data.bands import Bands, choose_bands
from ssltk.data.sources import Source
from ssltk.errors import OptionError
from ssltk.recipe import settings

IMAGES, FEWEST_TO_JUDGE_CLIPPING = 32, 8
SMALLER_IN_ANOTHER_TYPE, SMALLER_IN_FLOATS, SPANS_AWAY = 20, 100, 2


def inherited_bands(recorded: Bands | None, source: Source, data: settings.Data) -> Bands:
    """For a run that builds on a model. What `data` does not say is the model's, if the set has its kind of image."""
    if not recorded or not recorded.ranges or data.range == "image" or data.channels not in (None, recorded.channels):
        return choose_bands(source, data)
    found = choose_bands(source, replace(data, range=None))
    if _kind(found) != _kind(recorded):
        return choose_bands(source, data) if data.range else found
    if data.range:
        return choose_bands(source, replace(data, channels=recorded.channels))
    check_units(recorded, source)
    return recorded


def check_units(bands: Bands, source: Source) -> None:
    """Refuse a set that the range would leave all black or all white, such as reflectances for a model of counts."""
    if not bands.ranges:
        return
    is_picture = bands.stored in (1, 3)
    seen = [
        (record, header)
        for record, header in survey.with_headers([x for x, _ in survey.spread(source)], bands.pages_are_bands)
        if not (is_picture and "uint8" in (header.dtype, bands.dtype))  # `Bands.scale` converts those.
        and header.bands > max(bands.channels)
    ]
    if not seen:
        return
    seen = seen[:: len(seen) // (IMAGES + 1) + 1]
    measured = survey.measurements([x for x, _ in seen], bands.channels, bands.pages_are_bands, bands.alpha_is_band)
    pairs = [(x.astype(np.float64), own) for x, own in zip(measured, bands.ranges, strict=True) if x.any()]
    types = {header.dtype for _, header in seen}
    smaller = SMALLER_IN_ANOTHER_TYPE if bands.dtype not in types else SMALLER_IN_FLOATS * ("float" in bands.dtype)
    off = [_is_off(x[x != 0], *own, smaller, len(seen) >= FEWEST_TO_JUDGE_CLIPPING) for x, own in pairs]
    if 2 * sum(off) > len(off):
        low, high = np.quantile(np.concatenate([x for x, _ in pairs]), [0.01, 0.99])
        raise OptionError(
            "data.range",
            f"{source.name} has values from {low:.4g} to {high:.4g}, which are not in the units of this model's images "
            f"({bands}). Give the same range in the new units, as data.range=[LOW,HIGH]. It holds for every set of a "
            "command, so those must share their units.",
        )


def _is_off(values: np.ndarray, low: float, high: float, smaller: int, many_images: bool) -> bool:
    """A few dark or bright images may lie a little outside the range. `smaller` is 0 for integers of its own type."""
    least, middle, most = np.quantile(values, [0.01, 0.5, 0.99])
    if smaller and smaller * max(abs(least), abs(most)) < max(abs(low), abs(high)):
        return True
    reach = SPANS_AWAY * (high - low)
    return not low - reach <= middle <= high + reach or (many_images and (most < low or least > high))


def _kind(bands: Bands) -> int:
    return 3 if bands.stored == 1 else bands.stored
