"""SimCLR (Chen et al., 2020)."""

from itertools import combinations

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from ssltk.contracts.context import Context
from ssltk.contracts.step import Step
from ssltk.contracts.terms import Head
from ssltk.heads.siamese import ViewNames, compared_views, large_views
from ssltk.layers import mlp


class SimClr(Head):
    """NT-Xent: pick out an image's other view among both views of every image, on all processes.

    With more than two `views` (by default all but a rotated x3) the loss is the mean over their pairs. Under
    multi-crop, a small view is paired only with the large ones.
    """

    replayable = True

    def __init__(
        self,
        context: Context,
        *,
        hidden_dim: PositiveInt = 2048,
        projection_dim: PositiveInt = 256,
        temperature: PositiveFloat = 0.2,
        views: ViewNames | None = None,
    ) -> None:
        super().__init__()
        self.projector = mlp([context.feature_dim, hidden_dim, projection_dim])
        self.projection_dim, self.temperature = projection_dim, temperature
        self.views = compared_views(context, views)
        large = large_views(context, self.views)
        self.pairs = [(a, b) for a, b in combinations(self.views, 2) if a in large or b in large]

    def forward(self, step: Step) -> Tensor:
        z = {view: step.gather(F.normalize(step.projection(view))) for view in self.views}
        return torch.stack([nt_xent(z[a], z[b], step.rows, self.temperature) for a, b in self.pairs]).mean()


def nt_xent(z1: Tensor, z2: Tensor, rows: slice, temperature: float) -> Tensor:
    """The mean loss of the images at `rows`. z1 and z2 are all processes' unit vectors, [images, dim]."""
    logits = torch.cat([z1[rows], z2[rows]]) @ torch.cat([z1, z2]).T / temperature
    first = torch.arange(rows.start, rows.stop, device=z1.device)
    second = first + len(z1)
    logits = logits.scatter(1, torch.cat([first, second])[:, None], -torch.inf)
    return F.cross_entropy(logits, torch.cat([second, first]))
