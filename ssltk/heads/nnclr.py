"""NNCLR (Dwibedi et al., 2021)."""

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from ssltk.contracts.context import Context
from ssltk.contracts.step import Step
from ssltk.contracts.terms import Head
from ssltk.heads.siamese import BOTH_WAYS, Pairs, push
from ssltk.heads.simclr import nt_xent
from ssltk.layers import mlp


class NnClr(Head):
    """NT-Xent between one view's prediction and the other's nearest neighbour in a `queue` of past projections.

    The loss is averaged over (online, target) `pairs`. An image must not be its own neighbour. So the queue holds at
    most half of the set, and where the set is cached an image's own entries are passed over.
    """

    replayable = True
    queue: Tensor
    queued_images: Tensor

    def __init__(
        self,
        context: Context,
        *,
        hidden_dim: PositiveInt = 2048,
        projection_dim: PositiveInt = 256,
        predictor_dim: PositiveInt = 4096,
        temperature: PositiveFloat = 0.1,
        queue: PositiveInt = 32768,
        pairs: Pairs = BOTH_WAYS,
    ) -> None:
        super().__init__()
        self.projector = mlp([context.feature_dim, hidden_dim, projection_dim], last="standardized")
        self.predictor = mlp([projection_dim, predictor_dim, projection_dim])
        self.projection_dim, self.temperature, self.pairs = projection_dim, temperature, pairs
        if context.images:
            queue = min(queue, max(context.images // 2, 1))
        self.register_buffer("queue", F.normalize(torch.randn(queue, projection_dim)))
        self.register_buffer("queued_images", torch.full((queue,), -1))

    def forward(self, step: Step) -> Tensor:
        losses = []
        for online, target in self.pairs:
            p = step.gather(F.normalize(step.prediction(online)))
            losses.append(nt_xent(step.gather(step.target(target)), p, step.rows, self.temperature))
        return torch.stack(losses).mean()

    def target(self, step: Step, view: str) -> Tensor:
        z = step.projection(view).detach()
        with torch.autocast(z.device.type, enabled=False):  # bf16 cannot tell near neighbours apart.
            similarity = z @ self.queue.T
        if step.indices is not None:
            similarity.masked_fill_(step.indices[:, None] == self.queued_images, -torch.inf)
        return self.queue[similarity.argmax(1)]

    def after_step(self, step: Step) -> None:
        push(self.queue, step.gather(F.normalize(step.projection(self.pairs[0][0]))))
        if step.indices is not None:
            push(self.queued_images, step.gather(step.indices))
