"""What the heads that assign images to prototypes have in common."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Prototypes(nn.Linear):
    """The cosine of a projection with each prototype. They get no gradient until the share `start` of the training."""

    def __init__(self, dim: int, count: int, start: float) -> None:
        super().__init__(dim, count, bias=False)
        self.start = start

    def forward(self, projection: Tensor, progress: Tensor | None = None) -> Tensor:
        prototypes = F.normalize(self.weight)
        if self.start and progress is not None:
            prototypes = torch.where(progress < self.start, prototypes.detach(), prototypes)
        return F.normalize(projection, dim=-1) @ prototypes.T


def swapped_prediction(scores: Mapping[str, Tensor], choices: Mapping[str, Tensor], temperature: float) -> Tensor:
    """The mean cross-entropy of each view's scores against every other view's choice. All are [batch, prototypes]."""
    losses = []
    for view, score in scores.items():
        guess = (score / temperature).log_softmax(1)
        losses += [-(choice * guess).sum(1).mean() for other, choice in choices.items() if other != view]
    return torch.stack(losses).mean()
