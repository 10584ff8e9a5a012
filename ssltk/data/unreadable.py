"""Decode many images at once, and keep account of those that cannot be read."""

import json
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from ssltk.data.decoder import Unreadable, bytes_in_memory
from ssltk.data.records import Record
from ssltk.errors import UserError

Result = TypeVar("Result")
_CHUNK_IMAGES, _CHUNK_BYTES, _SMALL_BYTES = 32, 8 << 20, 4096


class Skipped:
    """The unreadable images met so far. Too large a share of them is an error."""

    def __init__(self, max_share: float | None = 0.1) -> None:
        """With no `max_share`, it only collects the reasons."""
        self.max_share = max_share
        self.reasons: dict[str, str] = {}
        self.read = self.failed = 0

    def for_one_set(self) -> "Skipped":
        """Each set answers for its own share, and adds its reasons to these."""
        tally = Skipped(self.max_share)
        tally.reasons = self.reasons
        return tally

    def note(self, read: int, failures: Iterable[tuple[str, str]] = ()) -> None:
        """Count `read` more images, of which `failures` are the unreadable ones' names and reasons."""
        self.read += read
        for name, reason in failures:
            self.reasons[name] = reason
            self.failed += 1

    def check(self, at_least: int = 0) -> None:
        """`at_least` stands for a set that is only partly read, so that a few early failures do not stop it."""
        if self.max_share is None:
            return
        allowed = math.ceil(self.max_share * max(self.read, at_least))
        if self.failed > allowed or 0 < self.failed == self.read >= at_least:
            examples = "; ".join(f"{name} ({reason})" for name, reason in list(self.reasons.items())[-3:])
            raise UserError(
                f"{self.failed:,} of {self.read:,} images cannot be read, which is over the share that may be skipped "
                f"(data.max_skipped = {self.max_share:g}): {examples}."
            )

    def summary(self) -> str:
        examples = "; ".join(f"{name} ({reason})" for name, reason in list(self.reasons.items())[:2])
        count = len(self.reasons)
        return f"{count:,} unreadable image{'s' * (count != 1)}: {examples}{'; ...' * (count > 2)}"

    def load(self, file: Path) -> None:
        if file.exists():
            self.reasons |= {
                entry["name"]: entry["reason"] for entry in map(json.loads, file.read_bytes().splitlines())
            }

    def as_lines(self) -> str:
        return "".join(json.dumps({"name": name, "reason": reason}) + "\n" for name, reason in self.reasons.items())


def readable(
    records: Iterable[Record], read: Callable[[Record], Result], skipped: Skipped, threads: int, ahead: bool = True
) -> Iterator[tuple[Record, Result]]:
    """`read` each record on a few threads, in order, holding only a few chunks in memory.

    Without `ahead`, nothing is read while the caller works, which suits a caller that needs every core itself.
    """
    tally = skipped.for_one_set()

    def attempt(chunk: list[Record]) -> list[Result | Unreadable]:
        results: list[Result | Unreadable] = []
        for record in chunk:
            try:
                results.append(read(record))
            except Unreadable as error:
                results.append(error)
        return results

    def finish(chunk: list[Record], future: Future | None) -> Iterator[tuple[Record, Result]]:
        for record, result in zip(chunk, future.result() if future else attempt(chunk), strict=True):
            if isinstance(result, Unreadable):
                tally.note(1, [(record.name, str(result))])
            else:
                tally.note(1)
                yield record, result

    with ThreadPoolExecutor(threads) as pool:
        pending: deque[tuple[list[Record], Future | None]] = deque()
        for chunk, size in _chunks(records):
            # Tiny images are decoded mostly in Python, where threads only contend for the interpreter.
            tiny = size < _SMALL_BYTES * len(chunk)
            pending.append((chunk, None if tiny else pool.submit(attempt, chunk)))
            if ahead and len(pending) > threads:
                yield from finish(*pending.popleft())
            elif not ahead and len(pending) == threads:
                yield from [pair for item in pending for pair in finish(*item)]
                pending.clear()
        while pending:
            yield from finish(*pending.popleft())
    tally.check()


def _chunks(records: Iterable[Record]) -> Iterator[tuple[list[Record], int]]:
    chunk, size = [], 0
    for record in records:
        chunk.append(record)
        size += stored_bytes(record)
        if len(chunk) == _CHUNK_IMAGES or size >= _CHUNK_BYTES:
            yield chunk, size
            chunk, size = [], 0
    if chunk:
        yield chunk, size


def stored_bytes(record: Record) -> int:
    try:
        return record.content.stat().st_size if isinstance(record.content, Path) else bytes_in_memory(record.content)
    except OSError:
        return 0
