"""Near-duplicates: pairs of images that are far nearer to each other than to their other neighbours.

Features and thumbnails propose each image's candidates, and the thumbnails are laid on each other. A pair's ratio is
its distance in pixels times a power of that in features, each relative to what is usual around the two. So one cut
serves sketches and satellite pictures alike.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ssltk.encoders.whitening import half_whitening
from ssltk.inference.bursts import is_frayed, isolation
from ssltk.inference.features import FeatureTable
from ssltk.inference.framing import THUMBNAIL
from ssltk.inference.neighbours import nearest_others, originals
from ssltk.inference.registration import detail, refined, searched

DIRECTIONS, ROWS_TO_FIT, ROWS_AT_ONCE = 128, 4096, 4096
NEIGHBOURS, FEATURES_POWER, LEAST_BY_FEATURES = 20, 0.6, 0.1
DIRECTIONS_TO_TRUST, WORTH_REFINING, LEAST_GAIN = 20, 0.7, 0.6
CUT, SURE_CUT = 0.3, 0.18
"""Of a pair's ratio. Splits take the wider: grouping too much only makes a score a little low."""
BURST_WEIGHT = 0.6
LONGEST_STEP, LEAST_SCALE, LEAST_DISTANCE = 0.45, 0.15, 0.02
"""As shares of the distance between strangers. Thin lines match within the last, whatever they are part of."""


class Links(NamedTuple):
    pairs: np.ndarray
    """[links, 2]: rows, of which none is a copy of an earlier one."""
    ratios: np.ndarray
    strict_ratios: np.ndarray
    """These are near 1 within a burst or a tight class, all of whose images are alike."""

    def where(self, mask: np.ndarray) -> "Links":
        return Links(*(column[mask] for column in self))


def near_duplicates(*by_model: Sequence[FeatureTable], device: torch.device | None = None) -> Links:
    """The pairs whose ratio is under `CUT`. Each of `by_model` holds one model's tables of the same images."""
    rows = torch.from_numpy(np.unique(originals(*by_model[0])))
    if len(rows) < 3:
        return Links(np.zeros((0, 2), np.int64), np.zeros(0), np.zeros(0))
    thumbnails = torch.cat([_thumbnails(table) for table in by_model[0]])[rows]
    features = [evened([table.vectors for table in tables])[rows] for tables in by_model]
    searches = [nearest_others(vectors, NEIGHBOURS, device) for vectors in features]
    others = torch.cat([*(found[:, :3] for _, found in searches), *_by_pixels(thumbnails, features[0], device)], dim=1)
    by_features = [_ratios(x, cosines, others) for x, (cosines, _) in zip(features, searches, strict=True)]
    weights = torch.stack([_weights(*both) for both in zip(features, by_features, strict=True)]).amin(0)
    repeated = (others[:, :, None] == others[:, None]).tril(-1).any(2)
    distances, maps = searched(thumbnails, others)
    strangers = _between_strangers(thumbnails)

    scales, usual = distances.masked_fill(repeated, torch.nan).nanmedian(1)
    scales = scales.clamp(min=1e-3)
    # Among nearly equal images every candidate is a duplicate, and only strangers show what is usual.
    strictly, usually = (weights / _for_pairs(x, others) for x in (scales, scales.clamp(min=LEAST_SCALE * strangers)))
    promising = ~repeated & (distances * usually < WORTH_REFINING)
    closest = distances[promising].minimum(refined(thumbnails, _pairs(promising, others), maps[promising]))
    # Refining also brings any two smooth images together, and that much of its gain is not the pair's own.
    some = _some_rows(len(rows))
    controls = refined(thumbnails, torch.stack([some, others[some, usual[some]]], dim=1), maps[some, usual[some]])
    gain = (controls / scales[some]).median().clamp(LEAST_GAIN, 1)
    closest = torch.full_like(distances, torch.inf).masked_scatter(promising, closest + LEAST_DISTANCE * strangers)
    ratios, strict_ratios = closest / gain * usually, closest / gain * strictly
    plain = is_frayed(_pairs(ratios < CUT, others), others, ~repeated & (distances < LEAST_SCALE * strangers))
    ratios[plain] = strict_ratios[plain]

    for vectors, own in zip(features, by_features, strict=True):
        steps = ~repeated & (distances < LONGEST_STEP * strangers) & (own < 1)
        ratios[steps] = ratios[steps].minimum(BURST_WEIGHT * isolation(vectors, _pairs(steps, others), device))
    found = ratios < CUT
    return Links(rows[_pairs(found, others)].numpy(), ratios[found].numpy(), strict_ratios[found].numpy())


def evened(parts: Sequence[Tensor]) -> Tensor:
    """Unit vectors along the features' main directions, half-whitened, so that no few directions decide a distance."""
    parts = [part if part.ndim == 2 else part.flatten(1, -2).mean(1) for part in parts]
    step = sum(map(len, parts)) // ROWS_TO_FIT + 1
    sample = F.normalize(torch.cat([part[::step] for part in parts]).nan_to_num(0, 0, 0))
    sample, mean = sample - sample.mean(0), sample.mean(0)
    axes = torch.randn(len(mean), min(DIRECTIONS, len(mean)), generator=torch.Generator().manual_seed(0))
    for _ in range(3):
        axes = torch.linalg.qr(sample.T @ (sample @ axes)).Q
    axes = axes @ half_whitening(sample @ axes)[0]
    blocks = (F.normalize(block.nan_to_num(0, 0, 0)) for part in parts for block in part.split(ROWS_AT_ONCE))
    return torch.cat([F.normalize((block - mean) @ axes) for block in blocks])


def _by_pixels(thumbnails: Tensor, features: Tensor, device: torch.device | None) -> list[Tensor]:
    """Candidates that are alike as they lie, that are when mirrored, and that are however turned and shifted."""
    plain, mirrored, spectra = map(torch.cat, zip(*map(_descriptions, thumbnails.split(ROWS_AT_ONCE)), strict=True))
    spectra = F.normalize((spectra - spectra.mean(0)) / spectra.std(0).clamp(min=1e-6) ** 0.7)
    wanted = (plain, 2), (mirrored, 3), (torch.cat([spectra, features], dim=1), 4)
    return [nearest_others(vectors, count, device)[1] for vectors, count in wanted]


def _descriptions(thumbnails: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    coarse = F.avg_pool2d(detail(thumbnails, 1.4, 6), 2)
    window = torch.hann_window(thumbnails.shape[-1], periodic=False).sqrt()
    spectra = torch.fft.fft2(detail(thumbnails) * window * window[:, None]).abs()[:, :7]
    spectra = spectra[..., :7] + spectra[..., -torch.arange(7)]
    mirrored = (coarse + coarse.flip(2)).chunk(2, dim=2)[0]
    return coarse.flatten(1), mirrored.flatten(1), F.normalize((spectra + spectra.mT).flatten(1))


def _ratios(features: Tensor, nearest_cosines: Tensor, others: Tensor) -> Tensor:
    """An image's scale is its mean distance to all but the nearest quarter of its neighbours."""
    scales = (1 - nearest_cosines[:, nearest_cosines.shape[1] // 4 :].mean(1)).clamp(min=1e-5)
    cosines = torch.stack([(features * features[column]).sum(1) for column in others.T], dim=1)
    return (1 - cosines) / _for_pairs(scales, others)


def _weights(features: Tensor, ratios: Tensor) -> Tensor:
    """Features that vary along few directions bring strangers together by chance, and count for less."""
    scatter = features.T @ features
    directions = (scatter.trace() ** 2 / scatter.square().sum().clamp(min=1e-12)).item()
    return ratios.clamp(min=LEAST_BY_FEATURES) ** (FEATURES_POWER * min(directions / DIRECTIONS_TO_TRUST, 1))


def _pairs(chosen: Tensor, others: Tensor) -> Tensor:
    return torch.stack([chosen.nonzero()[:, 0], others[chosen]], dim=1)


def _for_pairs(scales: Tensor, others: Tensor) -> Tensor:
    return (scales[:, None] * scales[others]).sqrt()


def _between_strangers(thumbnails: Tensor) -> float:
    some = thumbnails[_some_rows(len(thumbnails))]
    return searched(some, torch.arange(len(some)).roll(1)[:, None])[0].median().item()


def _some_rows(count: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))[:128]


def _thumbnails(table: FeatureTable) -> Tensor:
    """A table that was not made from images gets blank ones, which match nothing."""
    blank = torch.zeros(len(table), THUMBNAIL, THUMBNAIL, dtype=torch.uint8)
    return blank if table.thumbnails is None else table.thumbnails
