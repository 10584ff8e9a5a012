"""Learning from labels: the supervised baseline, and the loss of the constraint of the same name."""

import torch.nn.functional as F
from torch import nn

from ssltk.contracts.context import Context
from ssltk.contracts.step import Step
from ssltk.contracts.terms import Criterion, Head, Term
from ssltk.errors import UserError
from ssltk.recipe.options import Share


class Classification(Criterion):
    """The cross-entropy of a linear classifier, averaged over the labelled images of all processes."""

    def __init__(self, context: Context, *, view: str = "x1", label_smoothing: Share = 0.0) -> None:
        super().__init__()
        if len(context.classes) < 2:
            found = f"only '{context.classes[0]}'" if context.classes else "none"
            raise UserError(
                f"supervised needs labels of at least two classes in data.train, which has {found}. "
                "Label some images of each class, or train without it."
            )
        self.classifier = nn.Linear(context.feature_dim, len(context.classes))
        self.view, self.label_smoothing = view, label_smoothing

    def forward(self, step: Step) -> Term:
        logits, labels = self.classifier(step.features(self.view)), step.labels
        total = F.cross_entropy(logits, labels, ignore_index=-1, reduction="sum", label_smoothing=self.label_smoothing)
        labelled = step.gather((labels >= 0).sum()[None]).float().mean().clamp(min=1e-6)
        return Term(total / labelled, logs={"accuracy": (logits.argmax(1) == labels).sum() / labelled})


class Supervised(Classification, Head):
    """A linear classifier of `view`, trained on the labels. Images without one are left out of the loss."""

    replayable = True
