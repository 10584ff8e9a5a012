"""MoCo v3 (Chen et al., 2021), and the queue of MoCo v2 (Chen et al., 2020)."""

from typing import Any

import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from ssltk.contracts.context import Context
from ssltk.contracts.step import Step
from ssltk.heads.siamese import BOTH_WAYS, MomentumHead, Pairs, push
from ssltk.layers import mlp
from ssltk.recipe.options import Share


class MoCo(MomentumHead):
    """InfoNCE between queries and the keys of a moving average, averaged over (query, key) `pairs`.

    With no `queue` this is v3: the negatives are the other images' keys, on all processes. With a `queue` of that many
    past keys as the negatives, and `predictor = false`, it is v2. `standardize` ends the projector in a BatchNorm with
    no parameters, as v3 was published.
    """

    replayable = True
    queue: Tensor

    def __init__(
        self,
        context: Context,
        *,
        hidden_dim: PositiveInt = 4096,
        projection_dim: PositiveInt = 256,
        momentum: Share = 0.99,
        final_momentum: Share = 1.0,
        temperature: PositiveFloat = 0.2,
        queue: NonNegativeInt = 0,
        predictor: bool = True,
        standardize: bool = False,
        pairs: Pairs = BOTH_WAYS,
    ) -> None:
        widths = [context.feature_dim, hidden_dim, projection_dim]
        projector = mlp(widths, last="standardized" if standardize else "linear")
        super().__init__(context, projector, projection_dim, momentum, final_momentum)
        self.predictor = mlp([projection_dim, hidden_dim, projection_dim]) if predictor else None
        self.temperature, self.pairs, self.images = temperature, pairs, context.images
        self.register_buffer("queue", F.normalize(torch.randn(queue, projection_dim)))

    def forward(self, step: Step) -> Tensor:
        return torch.stack([self._info_nce(step, query, key) for query, key in self.pairs]).mean()

    def after_step(self, step: Step) -> None:
        super().after_step(step)
        if len(self.queue):
            push(self.queue, step.gather(F.normalize(step.target(self.pairs[0][1]))))

    def review(self, logs: dict[str, float], scores: dict[str, Any]) -> list[str]:
        if not self.images or len(self.queue) <= self.images:
            return []
        return [
            f"its queue of {len(self.queue):,} keys is longer than the set of {self.images:,} images, so each image "
            f"was pushed away from its own past keys. Set head.queue to at most {self.images // 2}."
        ]

    def _info_nce(self, step: Step, query: str, key: str) -> Tensor:
        q = F.normalize(step.projection(query) if self.predictor is None else step.prediction(query))
        k = F.normalize(step.target(key))
        positives = (q * k).sum(1, keepdim=True)
        scores = torch.cat([positives, q @ self.queue.T], dim=1) if len(self.queue) else q @ step.gather(k).T
        return ((scores / self.temperature).logsumexp(1, keepdim=True) - positives / self.temperature).mean()
