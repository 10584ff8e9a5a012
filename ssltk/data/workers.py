"""DataLoader workers that start quickly, outlive a launcher's signals, and never outlive their use."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable
from functools import partial
from multiprocessing.connection import Connection, wait
from queue import Empty, SimpleQueue
from typing import Any

import torch
from torch.utils.data import DataLoader

AHEAD = 2
"""How many items a worker may make beyond the last that was taken from it."""
GRACE_SECONDS = 1.0
"""How long a batch or a worker is still waited for, once it is time to stop."""


def can_fork() -> bool:
    """A forked worker has torch imported already. Only Linux forks safely, and a program may have chosen to spawn."""
    return sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) != "spawn"


def loaded(
    dataset: Any,
    workers: int,
    pin: bool = False,
    sampler: Iterable[Any] | None = None,
    stopping: Callable[[], bool] = lambda: False,
) -> Generator[Any, None, None]:
    """The dataset's items, made ahead by the workers. It ends early if none comes while `stopping()` is true."""
    released, release = multiprocessing.Pipe(duplex=False)
    loader = DataLoader(
        dataset,
        batch_size=None,
        sampler=sampler,
        collate_fn=_unchanged,
        num_workers=workers,
        prefetch_factor=AHEAD if workers else None,
        pin_memory=pin and workers > 0,
        worker_init_fn=partial(_start_worker, released),
        multiprocessing_context=("fork" if can_fork() else "spawn") if workers else None,
        generator=torch.Generator(),
    )
    # A stalled read cannot be interrupted, so a thread waits for it, and this one stays free to stop.
    asked: SimpleQueue[bool] = SimpleQueue()
    answers: SimpleQueue[Any] = SimpleQueue()
    waiter = threading.Thread(target=_answer, args=(iter(loader), asked, answers), daemon=True)
    waiter.start()
    try:
        while True:
            asked.put(True)
            item = _await(answers, stopping)
            if isinstance(item, StopIteration):
                return
            if isinstance(item, BaseException):
                raise item
            yield item.pin_memory() if pin and not workers else item
    finally:
        release.send(None)
        asked.put(False)
        waiter.join(2 * GRACE_SECONDS)


def _unchanged(item: Any) -> Any:
    return item


def _answer(items: Any, asked: SimpleQueue[bool], answers: SimpleQueue[Any]) -> None:
    while asked.get():
        try:
            answers.put(next(items))
        except BaseException as error:
            answers.put(error)


def _await(answers: SimpleQueue[Any], stopping: Callable[[], bool]) -> Any:
    while True:
        try:
            return answers.get(timeout=GRACE_SECONDS)
        except Empty:
            if stopping():
                return StopIteration()


def _start_worker(released: Connection, worker: int) -> None:
    # The launcher signals the whole tree. Workers must outlive the step and the checkpoint that follow.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_when_released, args=(released,), daemon=True).start()


def _exit_when_released(released: Connection) -> None:
    """A worker that is stuck in a read would notice neither the loader's end nor its parent's death."""
    parent = multiprocessing.parent_process()
    assert parent
    if parent.sentinel not in wait([released, parent.sentinel]):
        time.sleep(GRACE_SECONDS)
    os._exit(0)
