"""Labels beside a pretext task."""

from ssltk.contracts.terms import Constraint
from ssltk.heads.supervised import Classification


class Supervised(Classification, Constraint):
    """A linear classifier of `view`, trained on whichever images have labels while the head learns from them all."""

    replayable = True
