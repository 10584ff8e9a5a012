"""Which images are most worth labelling."""

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from ssltk.inference.features import FeatureTable
from ssltk.inference.neighbours import nearest, originals

TO_LABEL, CANDIDATES = 50, 2000


def worth_labelling(found: FeatureTable, margins: Tensor, labelled: FeatureTable) -> list[int]:
    """Rows of uncertain images that are like many other uncertain ones, and unlike the labelled and each other.

    This is greedy facility location, in which an image counts by one less the margin of its likeliest class.
    """
    is_new = originals(labelled, found)[len(labelled) :] == len(labelled) + np.arange(len(found))
    rows = [row for row in margins.argsort(stable=True).tolist() if is_new[row]][:CANDIDATES]
    if not rows:
        return []
    centre = F.normalize(labelled.vectors).mean(0)
    units, doubt = F.normalize(F.normalize(found.vectors[rows]) - centre), (1 - margins[rows]).clamp(min=1e-6)
    similarities = units @ units.T
    covered = nearest(F.normalize(labelled.vectors) - centre, units, 1)[0][:, 0].clamp(min=0)
    chosen: list[int] = []
    for _ in range(min(TO_LABEL, len(rows))):
        gains = doubt * ((similarities - covered).clamp_(min=0) @ doubt)
        gains[chosen] = -1
        chosen.append(int(gains.argmax()))
        covered = covered.maximum(similarities[chosen[-1]])
    return [rows[index] for index in chosen]
