"""RotNet (Gidaris et al., 2018)."""

import torch
import torch.nn.functional as F
from torch import nn

from ssltk.contracts.context import Context
from ssltk.contracts.step import Step
from ssltk.contracts.terms import Head, Term
from ssltk.errors import UserError
from ssltk.views.multi_view import TURNS


class RotNet(Head):
    """One linear layer tells which quarter turn each turned view has had."""

    replayable = True

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.views = [view for view in context.views if TURNS in context.layout(view)]
        if not self.views:
            raise UserError('rotnet needs turned views. Set views.name = "rotations".')
        self.classifier = nn.Linear(context.feature_dim, 4)

    def forward(self, step: Step) -> Term:
        logits = self.classifier(torch.cat([step.features(view) for view in self.views]))
        turns = torch.cat([step.views[view].parameters[TURNS] for view in self.views])
        return Term(F.cross_entropy(logits, turns), logs={"accuracy": (logits.argmax(1) == turns).float().mean()})
