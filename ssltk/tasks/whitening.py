"""The linear layer that ends a whitened encoder, fitted without labels."""

import torch
from torch import Tensor

from ssltk.encoders.whitening import Affine, half_whitening
from ssltk.inference.domains import FEWEST_TO_TRUST, Domains, aligned, rows_by_domain
from ssltk.tasks.graph import Graph, some_of

MOST_IMAGES, UNSMOOTHED = 8192, 0.4
OFFSETS_SHARE, OFFSETS_GAIN = 1 / 16, 0.1
"""At most this share of the directions is taken for the domains' offsets, and they keep this much of their length."""


def fit_whitening(features: Tensor, domains: Domains) -> Affine:
    """Half-whitening or, for several sources, a layer that brings them together.

    Weak directions are mostly those of one source alone, so raising them would drive the sources apart. The layer then
    also imitates smoothing over the aligned images' neighbours, and shrinks the directions between the sources' means.
    """
    rows = some_of(len(features), MOST_IMAGES).sort().values
    features, names = features[rows].nan_to_num(0, 0, 0), [domains[row] for row in rows.tolist()]
    means = [features[own].mean(0) for own in rows_by_domain(names).values() if len(own) >= FEWEST_TO_TRUST]
    if len(means) < 2:
        return half_whitening(features)
    graph = Graph(aligned(features, names))
    weight = (graph.projection().weights + UNSMOOTHED * graph.whitening.weights).T
    offsets = torch.stack(means) @ weight.T
    count = min(len(means) - 1, max(int(OFFSETS_SHARE * len(weight)), 1))
    between = torch.linalg.svd(offsets - offsets.mean(0), full_matrices=False).Vh[:count]
    weight = weight - (1 - OFFSETS_GAIN) * between.T @ between @ weight
    weight = weight / (features @ weight.T).var(0).mean().sqrt().clamp(min=1e-6)
    return weight, -weight @ features.mean(0)
