"""SwAV (Caron et al., 2020)."""

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from ssltk.contracts.context import Context
from ssltk.contracts.step import Step
from ssltk.contracts.terms import Head
from ssltk.heads.prototypes import Prototypes, swapped_prediction
from ssltk.heads.siamese import compared_views, large_views, push
from ssltk.layers import mlp
from ssltk.recipe.options import Share


class SwAV(Head):
    """Share the images out evenly among prototypes, in each large view. The other views predict that assignment.

    The prototypes stand still until the share `prototypes_start` of the training. A `queue` of past projections evens
    out a small batch, from the share `queue_start` of the training on. `epsilon` softens the assignment.
    """

    replayable = True
    queues: Tensor

    def __init__(
        self,
        context: Context,
        *,
        hidden_dim: PositiveInt = 2048,
        projection_dim: PositiveInt = 128,
        prototypes: PositiveInt = 3000,
        temperature: PositiveFloat = 0.1,
        epsilon: PositiveFloat = 0.05,
        sinkhorn_rounds: PositiveInt = 3,
        prototypes_start: Share = 0.01,
        queue: NonNegativeInt = 0,
        queue_start: Share = 0.05,
    ) -> None:
        super().__init__()
        self.projector, self.projection_dim = mlp([context.feature_dim, hidden_dim, projection_dim]), projection_dim
        self.prototypes = Prototypes(projection_dim, prototypes, prototypes_start)
        self.views = compared_views(context)
        self.large = large_views(context, self.views)
        self.temperature, self.epsilon, self.rounds = temperature, epsilon, sinkhorn_rounds
        self.queue_start = queue_start
        length = min(queue, context.images or queue)
        self.register_buffer("queues", torch.randn(len(self.large), length, projection_dim))

    def forward(self, step: Step) -> Tensor:
        z = torch.stack([step.projection(view) for view in self.views])
        scores = dict(zip(self.views, self.prototypes(z, step.progress), strict=True))
        choices = {view: self._assign(step, scores[view], self.queues[index]) for index, view in enumerate(self.large)}
        return swapped_prediction(scores, choices, self.temperature)

    def after_step(self, step: Step) -> None:
        for view, queue in zip(self.large, self.queues, strict=True):
            if len(queue):
                push(queue, step.gather(step.projection(view)))

    @torch.no_grad()
    def _assign(self, step: Step, scores: Tensor, queue: Tensor) -> Tensor:
        scores = step.gather(scores)
        choice = sinkhorn(scores / self.epsilon, self.rounds)[step.rows]
        if not len(queue):
            return choice
        with_queue = sinkhorn(torch.cat([scores, self.prototypes(queue)]) / self.epsilon, self.rounds)[step.rows]
        return torch.where(step.progress < self.queue_start, choice, with_queue)


def sinkhorn(logits: Tensor, rounds: int) -> Tensor:
    """Scale exp(logits), [images, prototypes], until each prototype has the same total and each image a total of 1."""
    q = logits.softmax(0)  # The first scaling of the columns, in the form that cannot overflow.
    for _ in range(rounds - 1):
        q = q / q.sum(1, keepdim=True).clamp(min=1e-30)
        q = q / q.sum(0)
    return q / q.sum(1, keepdim=True).clamp(min=1e-30)
