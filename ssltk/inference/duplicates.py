"""Near-duplicates: pairs of images that are far nearer to each other than to their other neighbours."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ssltk.inference.features import FeatureTable
from ssltk.inference.neighbours import nearest_others, originals

NEIGHBOURS = 20


def near_duplicates(
    *by_model: Sequence[FeatureTable], cut: float, device: torch.device | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of rows [pairs, 2], and the ratio of each one's distance to what is usual there, which is under `cut`."""
    rows = torch.from_numpy(np.unique(originals(*by_model[0])))
    views = [torch.cat([_pooled(table.vectors) for table in tables])[rows] for tables in by_model]
    if all(table.thumbnails is not None for table in by_model[0]):
        grey = torch.cat([x.thumbnails for x in by_model[0] if x.thumbnails is not None])[rows].flatten(1).float()
        views.append(grey - grey.mean(1, keepdim=True))
    pairs, ratios = [torch.zeros(0, 2, dtype=torch.long)], [torch.zeros(0)]
    for vectors in views if len(rows) > 3 else ():
        cosines, others = nearest_others(vectors, NEIGHBOURS, device)
        distances = (1 - cosines).clamp(min=1e-6)
        scales = distances[:, others.shape[1] // 4 :].mean(1)
        ratio = 2 * distances / (scales[:, None] * scales[others]).sqrt()
        pairs.append(torch.stack([rows[:, None].expand_as(others), rows[others]], dim=-1)[ratio < cut])
        ratios.append(ratio[ratio < cut])
    return torch.cat(pairs).numpy(), torch.cat(ratios).numpy()


def _pooled(vectors: Tensor) -> Tensor:
    return (vectors if vectors.ndim == 2 else vectors.flatten(1, -2).mean(1)).nan_to_num()
