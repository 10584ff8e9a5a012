"""The Kozachenko-Leonenko regulariser (Sablayrolles et al., 2019)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssltk.contracts.context import Context
from ssltk.contracts.step import Step
from ssltk.contracts.terms import Constraint
from ssltk.heads.siamese import ViewNames, chosen_views


class KoLeo(Constraint):
    """Spread the features over the sphere, by pushing each from its nearest neighbour. The mean over `views`."""

    replayable = True
    default_weight = 0.1

    def __init__(self, context: Context, *, views: ViewNames = ("x1",)) -> None:
        super().__init__()
        self.views = chosen_views(context, views)

    def forward(self, step: Step) -> Tensor:
        return torch.stack([koleo(step, step.features(view)) for view in self.views]).mean()


def koleo(step: Step, features: Tensor) -> Tensor:
    """-mean log(the distance from a unit feature to the nearest other, on any process). `features` is [batch, dim]."""
    own = F.normalize(features)
    everyone = step.gather(own)
    itself = torch.arange(step.rows.start, step.rows.stop, device=own.device)
    nearest = (own @ everyone.T).detach().scatter(1, itself[:, None], -torch.inf).argmax(1)
    return -((own - everyone.index_select(0, nearest)).norm(dim=1) + 1e-8).log().mean()
