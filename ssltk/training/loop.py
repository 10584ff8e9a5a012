"""The training loop."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ssltk import console
from ssltk.contracts.batch import Batch
from ssltk.errors import Interrupted
from ssltk.training.interrupts import Interrupts
from ssltk.training.metrics import Metrics
from ssltk.training.trainer import Trainer

Check = tuple[int, Callable[[], dict[str, float]]]
"""How many steps lie between its calls, and what gives more values for the log."""


@dataclass
class Loop:
    trainer: Trainer
    metrics: Metrics
    batch_size: int
    log_every: int
    checks: Sequence[Check]
    checkpoint_due: Callable[[int], bool]
    save: Callable[[], None]

    def run(self, batches: Iterator[Batch]) -> None:
        trainer, pace, first = self.trainer, _Pace(self.batch_size), self.trainer.done
        with Interrupts() as interrupts, console.progress("training", trainer.steps, first) as advance:
            while trainer.done < trainer.steps:
                with trainer.objective.timed("data"):
                    batch = pace.fetch(batches)
                readings = trainer.step(batch)
                step, last = trainer.done, trainer.done == trainer.steps
                self.metrics.add(readings, step)
                if trainer.stopwatch and step == first + 1 and not last:
                    trainer.stopwatch.restart()  # The first step also sets up kernels and workers.
                due = [check for every, check in self.checks if step % every == 0]
                advance(1, self._log(step, pace, due) if due or last or step % self.log_every == 0 else "")
                signal, saving = interrupts.agree(self.checkpoint_due(step))
                if signal or saving or last:
                    self.metrics.settle(step)
                    self.save()
                if signal:
                    raise Interrupted(signal)

    def _log(self, step: int, pace: "_Pace", checks: list[Callable[[], dict[str, float]]]) -> str:
        self.metrics.settle(step)
        extras = {"lr": self.trainer.lr, **pace.read()}
        for check in checks:
            extras |= check()
        line = self.metrics.write(step, extras)
        pace.restart()
        return f"loss {line['loss']:.3f}  {line['images_per_second']:,.0f} img/s  {line['data_wait']:.0%} waiting"


class _Pace:
    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self.restart()

    def restart(self) -> None:
        self.since, self.waited, self.images = time.perf_counter(), 0.0, 0

    def fetch(self, batches: Iterator[Batch]) -> Batch:
        started = time.perf_counter()
        batch = next(batches)
        self.waited += time.perf_counter() - started
        self.images += self.batch_size
        return batch

    def read(self) -> dict[str, float]:
        seconds = time.perf_counter() - self.since
        return {"images_per_second": self.images / seconds, "data_wait": self.waited / seconds}
