"""Mistakes that a user can mend. The command line prints them as one message, with no traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

from ssltk import urls


class UserError(Exception):
    """The recipe, the data or the command is at fault. The message names the cause and the fix."""

    def __init__(self, *parts: str) -> None:
        super().__init__(*map(urls.cleaned, parts))


class OptionError(UserError):
    """A mistake at one dotted key of a recipe."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key, self.problem = self.args

    def __str__(self) -> str:
        return f"{self.key}: {self.problem}"


class Diverged(UserError):
    """Training has reached values that are not finite."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]}. The last checkpoint is untouched. To go on from it, repeat the command with a lower "
            'optimizer.lr, a lower weight for a term, optimizer.clip_norm, or train.precision="fp32".'
        )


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


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence to append, with the nearest known name if there is one."""
    close = get_close_matches(name, list(known), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""


def unknown(what: str, name: str, known: Iterable[str]) -> str:
    """Word a failed look-up, with the nearest name and, when they are few, all of them."""
    names = list(known)
    message = f"unknown {what} '{name}'."
    message += suggestion(name, names)
    if 0 < len(names) <= 30:
        message += f" Available: {', '.join(names)}."
    return message
