"""A few real training steps of a tiny model on made-up images."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ssltk import distributed
from ssltk.contracts.batch import Batch
from ssltk.contracts.context import Context, Names
from ssltk.contracts.encoder import Encoder
from ssltk.hookspecs import hookimpl
from ssltk.recipe.merge import Table, merge
from ssltk.recipe.options import options_of
from ssltk.recipe.reading import Draft
from ssltk.recipe.resolved import Recipe
from ssltk.registry import KINDS, Registry
from ssltk.training.assembly import Method, assemble
from ssltk.training.placement import place
from ssltk.training.precision import forget_state
from ssltk.training.rehearsal import made_up_batch, rehearse
from ssltk.training.trainer import Trainer

SUBJECT = "subject"
SIZE, IMAGES, STEPS = 32, 16, 4
NAMES = Names(classes=("a", "b", "c"), domains=("one", "other"))
CPU = torch.device("cpu")


def expect(condition: object, cls: type, advice: str) -> None:
    if not condition:
        raise AssertionError(f"{cls.__name__}: {advice}")


class TinyEncoder(Encoder):
    """It has no BatchNorm, so two processes can give the gradients of one."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1), nn.GroupNorm(1, outputs), nn.GELU())
            for inputs, outputs in pairwise((3, 8, 12))
        )

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        first = self.stages[0](pixels - 0.5)
        second = self.stages[1](first)
        return {"stage1": first, "stage2": second, "features": second.mean((2, 3))}


def registry_with(kind: str, cls: type) -> Registry:
    """The installed components, the tiny encoder, and `cls` under the name SUBJECT."""
    expect(issubclass(cls, KINDS[kind]), cls, f"make it a subclass of ssltk.{KINDS[kind].__name__}.")
    registry = Registry()
    registry.add(SimpleNamespace(ssltk_encoders=hookimpl(lambda: {"tiny": TinyEncoder})), "ssltk.testing")
    registry.add(SimpleNamespace(**{f"ssltk_{kind}s": hookimpl(lambda: {SUBJECT: cls})}), cls.__module__)
    return registry


def narrow_head(registry: Registry, name: str) -> Table:
    widths = [option for option in options_of(registry.find("head", name)) if option.endswith(("_dim", "prototypes"))]
    return {"name": name, **dict.fromkeys(widths, 16)}


@dataclass(frozen=True)
class Trial:
    registry: Registry
    changes: Table
    dtype: torch.dtype = torch.float32

    def recipe(self) -> Recipe:
        table: dict[str, Any] = {
            "views": {"size": SIZE},
            "encoder": {"name": "tiny"},
            "head": narrow_head(self.registry, "byol"),
            "optimizer": {"name": "momentum", "lr": 1e-3},
            "schedule": {"warmup": 0.0},
            "train": {"batch_size": IMAGES},
        }
        return Recipe(Draft(merge(table, self.changes)), self.registry)

    def rehearsed(self) -> Method:
        method = assemble(self.recipe(), NAMES)
        place(method, CPU, self.dtype)
        rehearse(method, SIZE, CPU)
        return method

    @contextmanager
    def trainer(self) -> Iterator[Trainer]:
        forget_state()
        try:
            accelerator = Accelerator(cpu=True, mixed_precision="no")
            yield Trainer(self.rehearsed(), self.recipe(), accelerator, STEPS, compiled=False)
        finally:
            forget_state()


def batch_at(step: int) -> Batch:
    """This process's share of a made-up batch."""
    whole = made_up_batch(IMAGES, SIZE, len(NAMES.domains), len(NAMES.classes), seed=step)
    return whole.take(torch.arange(IMAGES)[distributed.own_rows(IMAGES // distributed.processes())])


def advance(trainer: Trainer, steps: int) -> list[dict[str, Tensor]]:
    return [trainer.step(batch_at(trainer.done)) for _ in range(steps)]


def graph_breaks(function: Any, *inputs: Any) -> list[str]:
    """Where torch.compile would have to fall back to Python."""
    torch._dynamo.reset()
    found = torch._dynamo.explain(function)(*inputs)
    torch._dynamo.reset()
    places = [
        f"{str(x.reason).splitlines()[0]} at {x.user_stack[-1].filename}:{x.user_stack[-1].lineno}"
        for x in found.break_reasons
    ]
    return places or ["somewhere that it does not name"] * (found.graph_count != 1)
