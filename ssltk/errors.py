"""Mistakes that a user can mend. The command line prints them as one message, with no traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class UserError(Exception):
    """The recipe, the data or the command is at fault. The message names the cause and the fix."""


class OptionError(UserError):
    """A mistake at one dotted key of a recipe."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key, self.problem = key, problem

    def __str__(self) -> str:
        return f"{self.key}: {self.problem}"


class Interrupted(BaseException):
    """A signal stopped the training, after its state was saved."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


@contextmanager
def under(key: str) -> Iterator[None]:
    """Blame a recipe key for any user's mistake raised inside."""
    try:
        yield
    except OptionError:
        raise
    except UserError as error:
        raise OptionError(key, str(error)) from None


def unknown(what: str, name: str, known: Iterable[str]) -> str:
    """Word a failed look-up, with the nearest name and, when they are few, all of them."""
    names = list(known)
    message = f"unknown {what} '{name}'."
    if close := get_close_matches(name, names, n=1):
        message += f" Did you mean '{close[0]}'?"
    if 0 < len(names) <= 30:
        message += f" Available: {', '.join(names)}."
    return message
