"""What a command prints. All of it goes to stdout, because the launcher turns stderr into a pipe."""

import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from ssltk import urls

SECONDS_BETWEEN_PLAIN_LINES = 30


def say(label: str, text: str) -> None:
    """Print one labelled line, from the main process only."""
    if _is_main():
        print(printable(f"{label:<12} {text}"), flush=True)


def printable(text: str) -> str:
    """Escape what a terminal would obey or could not encode: a name never starts a line, and a URL loses its secret."""
    text = re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", lambda match: repr(match[0])[1:-1], urls.cleaned(text))
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


@contextmanager
def progress(label: str, total: int | None, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yield `advance(count, detail="")`. A terminal gets a bar that leaves no trace, and a log gets a few lines."""
    if not (_is_main() and sys.stdout.isatty()):
        yield _PlainLines(label, total, done).advance
        return
    columns = TextColumn(f"{label:<12}"), BarColumn(16), MofNCompleteColumn(), TextColumn("{task.description}")
    with Progress(*columns, TimeRemainingColumn(), console=Console(), transient=True, refresh_per_second=2) as bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda count, detail="": bar.update(task, advance=count, description=detail or None)


@contextmanager
def quiet(library: str) -> Iterator[None]:
    """Keep a library's warnings out of the log for a while."""
    logger = logging.getLogger(library)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


class _PlainLines:
    def __init__(self, label: str, total: int | None, done: int) -> None:
        self.label, self.total, self.first, self.done = label, total, done, done
        self.started = self.printed = time.monotonic()
        self.detail = ""

    def advance(self, count: int, detail: str = "") -> None:
        self.done += count
        self.detail = detail or self.detail
        now = time.monotonic()
        if now - self.printed < SECONDS_BETWEEN_PLAIN_LINES or self.done == self.first:
            return
        self.printed = now
        parts = [f"{self.done:,}", self.detail]
        if self.total:
            left = (now - self.started) * (self.total - self.done) / (self.done - self.first)
            parts = [f"{self.done:,}/{self.total:,}", self.detail, f"{timedelta(seconds=round(left))} left"]
        say(self.label, "  ".join(filter(None, parts)))


def _is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"
