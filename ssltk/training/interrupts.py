"""Turn SIGINT and SIGTERM into a request to save and stop, on which all processes agree."""

import signal
import threading
from types import FrameType
from typing import Any, Self

import torch
import torch.distributed as dist

from ssltk.hardware import distributed


class Interrupts:
    def __init__(self) -> None:
        self.signal = 0
        self._group: Any = distributed.patient_group() if distributed.processes() > 1 else None

    def __enter__(self) -> Self:
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        self._before = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def asked(self) -> bool:
        """Whether this process has had a signal."""
        return bool(self.signal)

    def agree(self, checkpoint_due: bool) -> tuple[int, bool]:
        """The signal that any process has had, or 0, and whether any finds a checkpoint due."""
        wishes = torch.tensor([self.signal, checkpoint_due])
        if self._group is not None:
            dist.all_reduce(wishes, dist.ReduceOp.MAX, group=self._group)
        return int(wishes[0]), bool(wishes[1])

    def _note(self, number: int, frame: FrameType | None) -> None:
        # The launcher follows Ctrl-C with SIGTERM, so a second signal changes nothing.
        self.signal = self.signal or number
