"""SIGReg, the sketched isotropic Gaussian regulariser of LeJEPA (Balestriero and LeCun, 2025)."""

from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

from ssltk.contracts.context import Context
from ssltk.contracts.step import Step
from ssltk.contracts.terms import Constraint
from ssltk.heads.siamese import ViewNames, chosen_views

INTERVALS, LAST_KNOT = 16, 3.0


class SigReg(Constraint):
    """Keep each of the `views` a standard Gaussian, as seen along `directions` fresh random directions a step.

    It acts `on` the head's projection if there is one, and otherwise on the features.
    """

    replayable = True
    default_weight = 0.05

    def __init__(
        self,
        context: Context,
        *,
        on: Literal["projection", "features"] | None = None,
        directions: PositiveInt = 1024,
        views: ViewNames = ("x1",),
    ) -> None:
        super().__init__()
        self.on = on or ("projection" if context.head_projection_dim else "features")
        self.directions, self.views = directions, chosen_views(context, views)

    def forward(self, step: Step) -> Tensor:
        read = step.projection if self.on == "projection" else step.features
        return sigreg(step, torch.stack([read(view) for view in self.views]), self.directions)


def sigreg(step: Step, z: Tensor, directions: int) -> Tensor:
    """The Epps-Pulley statistic of all processes' z, [views, batch, dim], averaged over views and unit directions.

    That is N x the integral over t of exp(-t²/2) |mean exp(itx) - exp(-t²/2)|², by trapezoids from -3 to 3.
    """
    axes = F.normalize(torch.randn(z.shape[2], directions, generator=step.generator, device=z.device), dim=0)
    x, dt = z @ axes, LAST_KNOT / INTERVALS
    t = dt * torch.arange(1, INTERVALS + 1, device=z.device)  # At t = 0 the error is always 0.
    angles = (knot * x for knot in t)  # One knot at a time stays in a CPU's cache, and is several times faster.
    sums = torch.stack([torch.stack([angle.cos().sum(1), angle.sin().sum(1)]) for angle in angles], dim=-1)
    sums = step.gather(sums[None])
    images = len(sums) * z.shape[1]
    real, imaginary = sums.sum(0) / images
    gaussian = (-t.square() / 2).exp()
    error = ((real - gaussian).square() + imaginary.square()).mean((0, 1))
    return images * (dt * (1 + (t < LAST_KNOT)) * gaussian * error).sum()
