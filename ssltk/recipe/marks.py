"""What a recipe's key bears on. Each setting says so in its annotation, in settings.py."""

from dataclasses import dataclass
from enum import Enum, auto


class Mark(Enum):
    INCIDENTAL = auto()
    """It changes no result, so a run resumes with any value."""
    SCORING = auto()
    """It changes the scores, and not the weights."""
    PATH = auto()
    """It names images, plugin files or the output, relative to the file that sets it."""
    MODEL = auto()
    """It names a model, which may be a folder."""
    INFERENCE = auto()
    """The commands that use a finished model take it too."""
    OF_ONE_SET = auto()
    """It says how one set is laid out, and so nothing of any other."""


@dataclass(frozen=True)
class Clears:
    """Setting the key drops these inherited keys of its table: always, or only if its value is another."""

    keys: tuple[str, ...]
    if_changed: bool = False
