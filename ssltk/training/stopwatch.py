"""Share a step's time out among its parts, for train.profile."""

import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


class Stopwatch:
    """Each moment belongs to the innermost section. On a GPU it waits at each change, which slows the run a little."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.seconds = device, Counter[str]()
        self.section, self.since = "other", time.perf_counter()
        self._marks: list[tuple[int, str]] = []

    @contextmanager
    def __call__(self, section: str) -> Iterator[None]:
        outer = self.section
        self._switch(section)
        try:
            yield
        finally:
            self._switch(outer)

    def follow_backward(self, loss: Tensor) -> None:
        """Charge each node of the backward pass to the section whose forward pass made it."""
        marks, self._marks = self._marks, []
        pending: list[Any] = [loss.grad_fn]
        seen = set()
        while pending:
            node = pending.pop()
            if node is not None and node not in seen and node.next_functions:
                seen.add(node)
                section = marks[bisect_right(marks, node._sequence_nr(), key=lambda mark: mark[0]) - 1][1]
                node.register_prehook(lambda _, section=section: self._switch(section))
                pending += [parent for parent, _ in node.next_functions]

    def shares(self) -> dict[str, float]:
        return {section: seconds / self.seconds.total() for section, seconds in self.seconds.most_common()}

    def restart(self) -> None:
        self._switch(self.section)
        self.seconds.clear()

    def _switch(self, section: str) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        now = time.perf_counter()
        self.seconds[self.section] += now - self.since  # type: ignore[assignment]
        self.section, self.since = section, now
        self._marks.append((torch.autograd._get_sequence_nr(), section))
