"""What the images say of each other without labels: a graph of nearest neighbours, and smoothing along it."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import csr_array, diags_array
from torch import Tensor, nn

from ssltk.encoders.whitening import half_whitening
from ssltk.inference.neighbours import nearest_others

MOST_IMAGES = 20_000
"""In one graph. What is learned from them is linear, and serves any number of others."""
NEIGHBOURS, MUTUAL, REACH, STEPS = 10, 0.7, 0.85, 15
RIDGE = 1.0


def some_of(count: int, most: int) -> Tensor:
    """The rows of a seeded sample, in random order."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))[:most]


class Projection(nn.Module):
    """Features [images, dim] to unit vectors, by a linear map of the centred unit features."""

    centre: Tensor
    weights: Tensor

    def __init__(self, centre: Tensor, weights: Tensor) -> None:
        super().__init__()
        self.register_buffer("centre", centre)
        self.register_buffer("weights", weights)

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize((F.normalize(features) - self.centre) @ self.weights)


class Graph:
    """Links each image to its nearest, by half-whitened features. A link that only one end makes counts for little."""

    def __init__(self, features: Tensor) -> None:
        units = F.normalize(features)
        self.whitening = Projection(units.mean(0), half_whitening(units)[0].T)
        self.whitened = self.whitening(features)
        cosines, self.neighbours = nearest_others(self.whitened, NEIGHBOURS)
        distances = (1 - cosines).clamp(min=1e-6)
        weights = torch.exp(-2 * distances / distances[:, -1:]).flatten().numpy()
        starts = np.arange(len(features) + 1) * self.neighbours.shape[1]
        links = csr_array((weights, self.neighbours.flatten().numpy().copy(), starts), shape=(len(features),) * 2)
        links = (1 - MUTUAL) * (links + links.T) / 2 + MUTUAL * (links * links.T).sqrt()
        scales = diags_array(links.sum(1).clip(1e-12) ** -0.5)
        self.links = (REACH * (scales @ links @ scales)).astype(np.float32).tocsr()

    def smooth(self, values: Tensor) -> Tensor:
        """Zhou et al.'s (2004) iteration Z <- a S Z + (1 - a) X, for `values` X [images, any]."""
        smoothed, own = values.numpy(), (1 - REACH) * values.numpy()
        for _ in range(STEPS):
            smoothed = self.links @ smoothed
            smoothed += own
        return torch.from_numpy(smoothed)

    def projection(self) -> Projection:
        """The linear map that best imitates smoothing. It tightens the clusters, for images outside the graph too."""
        x, ridge = self.whitened, RIDGE * torch.eye(self.whitened.shape[1])
        imitation = torch.linalg.solve(x.T @ x + ridge, x.T @ self.smooth(x) + (1 - REACH) * ridge)
        return Projection(self.whitening.centre, self.whitening.weights @ imitation)
