"""metrics.jsonl: a line for each logged step, holding the means since the line before."""

import json
import math
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ssltk.contracts.batch import Batch
from ssltk.errors import Diverged, UserError
from ssltk.hardware import distributed

MOST_PENDING = 100


class Metrics:
    """Readings stay on their device until they are needed, so that a step does not wait for them."""

    def __init__(
        self, file: Path | None, state: dict[str, Any], track: Callable[[dict[str, float], int], None]
    ) -> None:
        """`file` is None on all but the main process. Lines after the checkpoint that `state` came from are dropped."""
        self.file, self.track = file, track
        self.sums: dict[str, float] = state.get("sums", {})
        self.count: int = state.get("count", 0)
        self._pending: list[Tensor] = []
        self._names: list[str] = []
        if file:
            with file.open("ab") as stream:
                stream.truncate(min(state.get("bytes", 0), stream.tell()))

    def add(self, readings: dict[str, Tensor], step: int) -> None:
        if list(readings) != self._names or len(self._pending) >= MOST_PENDING:
            self.settle(step - 1)
        self._names = list(readings)
        self._pending.append(torch.stack([value.float() for value in readings.values()]))

    def settle(self, step: int) -> None:
        """Fetch the readings up to `step`. A loss that is not finite stops the run here."""
        if not self._pending:
            return
        rows, self._pending = distributed.average(torch.stack(self._pending)).tolist(), []
        for number, row in enumerate(rows, start=step - len(rows) + 1):
            values = dict(zip(self._names, row, strict=True))
            if not math.isfinite(values["loss"]):
                terms = [name for name, value in values.items() if "/" not in name and not math.isfinite(value)]
                culprits = ", ".join(name for name in terms if name not in ("loss", "spread")) or "the weighted sum"
                raise Diverged(f"the loss is not finite at step {number}, in {culprits}")
            self.count += 1
            for name, value in values.items():
                self.sums[name] = self.sums.get(name, 0.0) + value

    def write(self, step: int, extras: dict[str, float]) -> dict[str, float]:
        self.settle(step)
        line = {name: total / self.count for name, total in self.sums.items()} | extras
        line = {name: value for name, value in line.items() if math.isfinite(value)}
        self.sums, self.count = {}, 0
        if self.file:
            try:
                with self.file.open("a") as stream:
                    stream.write(json.dumps({"step": step, **line}) + "\n")
            except OSError as error:
                raise UserError(f"cannot write {self.file}: {error.strerror}.") from None
            self.track(line, step)
        return line

    def state(self) -> dict[str, Any]:
        assert not self._pending
        if not self.file:
            return {}
        with self.file.open("ab") as stream:
            os.fsync(stream.fileno())
            return {"sums": self.sums, "count": self.count, "bytes": stream.tell()}


class Pace:
    """Images a second, and the share of the time spent waiting for them."""

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self.restart()

    def restart(self) -> None:
        self.since, self.waited, self.images = time.perf_counter(), 0.0, 0

    def fetch(self, batches: Iterator[Batch]) -> Batch | None:
        started = time.perf_counter()
        batch = next(batches, None)
        self.waited += time.perf_counter() - started
        self.images += self.batch_size
        return batch

    def read(self) -> dict[str, float]:
        seconds = time.perf_counter() - self.since
        return {"images_per_second": self.images / seconds, "data_wait": self.waited / seconds}
