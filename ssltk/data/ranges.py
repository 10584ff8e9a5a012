"""Estimate the values that map to 0 and 1, so that no fill value, hot pixel or broken image flattens the rest."""

from collections.abc import Sequence

import numpy as np

TAIL = 0.0005
"""The share of the values at each end that may be clipped."""
FEWEST_LEVELS = 16
"""Among fewer distinct values, as in a map of classes, a distant one is no outlier."""
FULL_SCALES = (1.0, 255.0, 65535.0)


def estimate_ranges(bands: Sequence[np.ndarray], picture: bool) -> tuple[tuple[float, float], ...]:
    """One range for each band's values. A grey or colour picture that fills a usual scale keeps that scale."""
    ranges = tuple(_estimate(values.astype(np.float64)) for values in bands)
    for white in FULL_SCALES if picture else ():
        if all(low >= 0 and high <= white and high - low > white / 2 for low, high in ranges):
            return ((0.0, white),) * len(ranges)
    return ranges


def _estimate(values: np.ndarray) -> tuple[float, float]:
    if not len(values):
        return 0.0, 1.0
    values = _without_outliers(values)
    least, low, high, most = (float(x) for x in np.quantile(values, [0, TAIL, 1 - TAIL, 1], method="nearest"))
    if low == high:  # Nearly all is background, so the little that is not must not be clipped.
        low, high = least, most
    reach = (high - low) / 2
    low, high = max(least, low - reach), min(most, high + reach)
    return (low, high) if low < high else (low, low + max(abs(low), 1.0))


def _without_outliers(values: np.ndarray) -> np.ndarray:
    # Undeclared nodata and saturation are one value, however frequent, that lies far from all the others.
    inner = values[(values > values.min()) & (values < values.max())]
    if len(np.unique(inner)) >= FEWEST_LEVELS:
        reach = 4 * np.ptp(inner)
        values = values[(values >= inner.min() - reach) & (values <= inner.max() + reach)]
    low, high = np.quantile(values, [0.02, 0.98])
    reach = 1000 * (high - low)
    return values[(values >= low - reach) & (values <= high + reach)] if reach else values
