"""SimCLR (Chen et al., 2020)."""

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from ssltk.contracts.context import Context
from ssltk.contracts.step import Step
from ssltk.contracts.terms import Head
from ssltk.layers import mlp


class SimClr(Head):
    """NT-Xent: pick out an image's other view among both views of every image, on all processes."""

    def __init__(
        self,
        context: Context,
        *,
        hidden_dim: PositiveInt = 2048,
        projection_dim: PositiveInt = 256,
        temperature: PositiveFloat = 0.2,
    ) -> None:
        super().__init__()
        self.projector = mlp([context.feature_dim, hidden_dim, projection_dim])
        self.projection_dim, self.temperature = projection_dim, temperature

    def forward(self, step: Step) -> Tensor:
        z1, z2 = (F.normalize(step.projection(view)) for view in ("x1", "x2"))
        candidates = torch.cat([step.gather(z1), step.gather(z2)])
        logits = torch.cat([z1, z2]) @ candidates.T / self.temperature
        first = torch.arange(step.rows.start, step.rows.stop, device=z1.device)
        second = first + len(candidates) // 2
        logits = logits.scatter(1, torch.cat([first, second])[:, None], -torch.inf)
        return F.cross_entropy(logits, torch.cat([second, first]))
