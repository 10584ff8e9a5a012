"""A frozen teacher beside a pretext task."""

from ssltk.contracts.terms import Constraint
from ssltk.heads.distill import Distillation


class Distill(Distillation, Constraint):
    """Keep the features a linear map away from those of a frozen `teacher`. The options are the distill head's."""

    replayable = True
