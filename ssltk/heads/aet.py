"""Auto-encoding transformations (Zhang et al., 2019)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssltk.contracts.context import Context
from ssltk.contracts.step import Step
from ssltk.contracts.terms import Head
from ssltk.errors import UserError
from ssltk.views.projective import HOMOGRAPHY


class Aet(Head):
    """One linear layer on the features of an image and of its warp regresses the warp's 8 coefficients."""

    replayable = True

    def __init__(self, context: Context) -> None:
        super().__init__()
        if HOMOGRAPHY not in context.layouts.get("warped", {}):
            raise UserError('aet needs a warped view. Set views.name = "projective".')
        self.regressor = nn.Linear(2 * context.feature_dim, 8)

    def forward(self, step: Step) -> Tensor:
        joined = torch.cat([step.features("x1"), step.features("warped")], dim=1)
        return F.mse_loss(self.regressor(joined), step.views["warped"].parameters[HOMOGRAPHY])
