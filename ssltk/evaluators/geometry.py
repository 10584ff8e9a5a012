"""Alignment and uniformity (Wang and Isola, 2020), and the collapse measure."""

import math

import torch
import torch.nn.functional as F

from ssltk.contracts.evaluator import Evaluator, Features, Scores
from ssltk.layers import cosine_distance, spread

MOST_ROWS = 4000


class Geometry(Evaluator):
    """How the unit features lie. It needs no labels.

    "uniformity" is ln mean exp(-2 d²) over pairs, and "alignment" the mean d² between two random crops of one image:
    lower is better for both. "collapse" is the mean deviation of a dimension, from 0 up to "healthy", 1 / sqrt(dim).
    """

    val_copies = 2

    def score(self, train: Features, val: Features) -> Scores:
        assert val.augmented is not None
        squared = torch.pdist(F.normalize(val.vectors[:: len(val) // (MOST_ROWS + 1) + 1])).square()
        healthy = 1 / math.sqrt(val.vectors.shape[1])
        return {
            "uniformity": (-2 * squared).exp().mean().log().item(),
            "alignment": cosine_distance(val.augmented[:, 0], val.augmented[:, 1]).mean().item(),
            "collapse": spread(val.vectors).item() * healthy,
            "healthy": healthy,
        }
