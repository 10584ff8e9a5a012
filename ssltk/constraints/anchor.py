"""An anchor to the encoder as it was at the start."""

import copy

import torch
from torch import Tensor

from ssltk.contracts.context import Context
from ssltk.contracts.step import Step
from ssltk.contracts.terms import Constraint
from ssltk.encoders.frozen_stages import last_frozen_stage, run_after
from ssltk.heads.siamese import ViewNames, chosen_views
from ssltk.layers import Frozen, cosine_distance


class Anchor(Constraint):
    """Keep the features of `views` near those that the encoder gave at the start, however long the run is.

    The start shares the work of the stages that are frozen, and runs only its own copy of the others.
    """

    replayable = True

    def __init__(self, context: Context, *, views: ViewNames = ("x1", "x2")) -> None:
        super().__init__()
        self.views = chosen_views(context, views)
        start = copy.deepcopy(context.encoder).eval()
        self.shared = last_frozen_stage(start, context)
        self.start = Frozen(start)

    def forward(self, step: Step) -> Tensor:
        return torch.stack([cosine_distance(step.features(x), self._target(step, x)).mean() for x in self.views]).mean()

    @torch.no_grad()
    def _target(self, step: Step, view: str) -> Tensor:
        if self.shared:
            return step.run(run_after, self.start.module, self.shared, step.features(view, self.shared))
        return step.run(self.start, step.views[view].pixels)["features"]
