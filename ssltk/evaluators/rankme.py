"""RankMe (Garrido et al., 2023)."""

import torch
from torch import Tensor

from ssltk.contracts.evaluator import Evaluator, Features, Scores

MOST_ROWS = 25_600


def effective_rank(vectors: Tensor, floor: float = 0) -> float:
    """exp of the entropy of the normalised singular values, of those that reach `floor`."""
    singular = torch.linalg.svdvals(vectors[:: len(vectors) // (MOST_ROWS + 1) + 1].float()).double()
    singular = singular[singular >= floor]
    return torch.special.entr(singular / singular.sum()).sum().exp().item() if singular.sum() > 0 else 0.0


class RankMe(Evaluator):
    """The effective rank of the training images' features. It needs no labels, and higher is usually better."""

    def score(self, train: Features, val: Features) -> Scores:
        return train.overall_and_by_domain(lambda mask: {"rank": effective_rank(train.take(mask).vectors)})
