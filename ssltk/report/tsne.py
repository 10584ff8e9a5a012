"""Lay vectors out on a plane."""

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.manifold import TSNE
from torch import Tensor


def tsne(vectors: Tensor) -> np.ndarray:
    """Two dimensions that keep cosine neighbourhoods."""
    points = F.normalize(vectors.float().nan_to_num())
    # Identical points, as a collapsed encoder gives, would divide by zero.
    points = points + 1e-6 * torch.randn(points.shape, generator=torch.Generator().manual_seed(0))
    if points.shape[1] < 2:
        points = points.repeat(1, 2)
    model = TSNE(perplexity=min(30, (len(points) - 1) / 3), max_iter=500, angle=0.7, random_state=0)
    return model.fit_transform(points.numpy())
