"""CUDA graphs, streams and events.

As a real graph does, this one keeps each kernel with its Python numbers and its tensors' addresses, changes nothing as
it is captured, and runs no Python again. So whatever a recording would freeze shows as a difference from plain steps.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ssltk.testing.gpu.card import Card, storage_of, tensors_in, unwatched


class _Kernel(NamedTuple):
    operation: Any
    args: Any
    kwargs: Any
    allocated: dict[int, Tensor]
    """The outputs that have memory of their own, by position."""


class Graph:
    """It holds every tensor that it made, where a real one reuses their memory as a plain step does."""

    def __init__(self, card: Card) -> None:
        self.card = card
        self.kernels: list[_Kernel] = []
        self._own: set[int] = set()
        self._overwritten: dict[int, tuple[Any, Any]] = {}
        card.graphs.add(self)

    def add(self, operation: Any, args: Any, kwargs: Any) -> Any:
        """The kernel does run, since the Python that follows needs its outputs' shapes."""
        if (generator := kwargs.get("generator")) is not None and generator._cdata != self.card.generator._cdata:
            raise RuntimeError("Attempt to increase offset for a CUDA generator not in capture mode.")
        written = [storage_of(tensor) for tensor in written_by(operation, args, kwargs)]
        for storage in written:
            if storage._cdata not in self._own and storage._cdata not in self._overwritten:
                self._overwritten[storage._cdata] = storage, storage.clone()
        kept_args, kept_kwargs = tree_map_only(Tensor, self._as_launched, (args, kwargs))
        result = self.card.run(operation, args, kwargs)
        given = {storage_of(tensor)._cdata for tensor in tensors_in(*args, *kwargs.values())}
        outputs = enumerate(tensors_in(result))
        allocated = {position: x.detach() for position, x in outputs if storage_of(x)._cdata not in given}
        self._own.update(storage_of(tensor)._cdata for tensor in allocated.values())
        if allocated or (written and torch.Tag.inplace_view not in operation.tags):
            self.kernels.append(_Kernel(operation, kept_args, kept_kwargs, allocated))
        return result

    def undo(self) -> None:
        with unwatched():
            while self._overwritten:
                storage, before = self._overwritten.popitem()[1]
                storage.copy_(before)

    def replay(self) -> None:
        self.card.replays += 1
        with unwatched(), torch.no_grad():
            for operation, args, kwargs, allocated in self.kernels:
                outputs = tensors_in(self.card.run(operation, args, kwargs))
                for position, address in allocated.items():
                    address.copy_(outputs[position])

    def _as_launched(self, tensor: Tensor) -> Tensor:
        """A scalar on the host goes by value. An alias keeps today's shape, which an in-place view may change."""
        return tensor.detach() if tensor.ndim or self.card.holds(tensor) else tensor.clone()


@contextmanager
def capturing(card: Card, graph: Graph, **options: Any) -> Iterator[None]:
    card.capturing, state = graph, card.generator.get_state()
    try:
        yield
        card.recordings += 1
    finally:
        card.capturing = None
        card.generator.set_state(state)
        graph.undo()


@contextmanager
def on_side_stream(card: Card, stream: object) -> Iterator[None]:
    before, card.on_side_stream = card.on_side_stream, True
    try:
        yield
    finally:
        card.on_side_stream = before


def check_streams(card: Card, losses: list[Tensor]) -> None:
    """A gradient accumulates on the stream where its node was made, and an old loss may have kept that node alive."""
    seen: set[Any] = set()
    pending: list[Any] = [loss.grad_fn for loss in losses]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            made_aside = node.metadata.setdefault("side stream", card.on_side_stream or bool(card.capturing))
            if card.capturing and not made_aside:
                raise RuntimeError("CUDA error: operation would make the legacy stream depend on a capturing stream")


def written_by(operation: Any, args: Any, kwargs: Any) -> list[Tensor]:
    declared = operation._schema.arguments
    given = dict(zip((x.name for x in declared), args, strict=False)) | kwargs
    names = [x.name for x in declared if x.alias_info and x.alias_info.is_write]
    if given.get("training"):  # BatchNorm's schema does not admit to these.
        names += ["running_mean", "running_var"]
    return tensors_in(*(given.get(name) for name in names))


class Stream:
    """All work is done as soon as it is asked for."""

    def __init__(self, card: Card, *args: Any, **options: Any) -> None:
        self.card = card

    def wait_stream(self, other: object) -> None:
        pass

    def is_capturing(self) -> bool:
        return bool(self.card.capturing)

    def synchronize(self) -> None:
        self.card.wait("synchronize")

    def query(self) -> bool:
        return True


class Event(Stream):
    def record(self, stream: object = None) -> None:
        self.at = time.perf_counter()

    def wait(self, stream: object = None) -> None:
        pass

    def elapsed_time(self, end: "Event") -> float:
        return 1000 * (end.at - self.at)
