"""A few real training steps of a tiny model on made-up images."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
from einops import rearrange, repeat
from torch import Tensor, nn

from ssltk.contracts.batch import Batch
from ssltk.contracts.context import Context, Names
from ssltk.contracts.encoder import Encoder
from ssltk.contracts.synthetic import synthetic_batch
from ssltk.hardware import distributed
from ssltk.hookspecs import hookimpl
from ssltk.recipe.merge import Table, merge
from ssltk.recipe.options import options_of
from ssltk.recipe.reader import MergedRecipe
from ssltk.recipe.resolved import Recipe
from ssltk.registry import KINDS, Registry
from ssltk.training.accelerator import accelerating
from ssltk.training.assembly import Method, assemble
from ssltk.training.rehearsal import rehearse
from ssltk.training.trainer import Trainer

SUBJECT = "subject"
SIZE, IMAGES, STEPS = 32, 16, 8
NAMES = Names(classes=("a", "b", "c"), domains=("one", "other"))
CPU = torch.device("cpu")


def expect(condition: object, cls: type, advice: str) -> None:
    if not condition:
        raise AssertionError(f"{cls.__name__}: {advice}")


class TinyEncoder(Encoder):
    """It has no BatchNorm, so two processes can give the gradients of one."""

    replayable = True
    patch_size = 4

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1), nn.GroupNorm(1, outputs), nn.GELU())
            for inputs, outputs in pairwise((context.channels, 8, 12))
        )

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        first = self.stages[0](pixels - 0.5)
        second = self.stages[1](first)
        patches = rearrange(second, "b c h w -> b (h w) c")
        return {"patches": patches, "stage1": first, "stage2": second, "features": second.mean((2, 3))}

    def forward_masked(self, pixels: Tensor, mask: Tensor, keep: int | None) -> dict[str, Tensor]:
        hidden = repeat(mask, "b (h w) -> b 1 (h 4) (w 4)", h=pixels.shape[2] // 4)
        layers = self(pixels.masked_fill(hidden, 0.5))
        if keep is None:
            return layers
        visible = mask.int().argsort(dim=1, stable=True)[:, :keep, None]
        return layers | {"patches": layers["patches"].gather(1, visible.expand(-1, -1, 12))}


def tiny_teacher(name: object, size: int | None = None, channels: int | None = None) -> Encoder:
    """It stands for any model that a term asks for, so that a check downloads nothing."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        teacher = TinyEncoder(Context(channels=channels or 3)).eval()
    teacher.size = size or SIZE // 2
    return teacher


def registry_with(kind: str, cls: type) -> Registry:
    """The installed components, the tiny encoder, and `cls` under the name SUBJECT."""
    expect(issubclass(cls, KINDS[kind]), cls, f"make it a subclass of ssltk.{KINDS[kind].__name__}.")
    registry = Registry()
    registry.add(SimpleNamespace(ssltk_encoders=hookimpl(lambda: {"tiny": TinyEncoder})), "ssltk.testing")
    registry.add(SimpleNamespace(**{f"ssltk_{kind}s": hookimpl(lambda: {SUBJECT: cls})}), cls.__module__)
    return registry


def narrow_head(registry: Registry, name: str) -> Table:
    options = [x.name for x in options_of(registry.find("head", name)).values() if x.default is not None]
    widths = {option: 16 for option in options if option.endswith(("_dim", "prototypes"))}
    return {"name": name, **widths, **{option: 1 for option in options if option.endswith("_depth")}}


@dataclass(frozen=True)
class Trial:
    registry: Registry
    changes: Table
    dtype: torch.dtype = torch.float32
    device: torch.device = CPU

    def recipe(self) -> Recipe:
        table: dict[str, Any] = {
            "views": {"size": SIZE},
            "encoder": {"name": "tiny"},
            "head": narrow_head(self.registry, "byol"),
            "optimizer": {"name": "momentum", "lr": 1e-3},
            "schedule": {"warmup": 0.0},
            "train": {"batch_size": IMAGES},
        }
        return Recipe(MergedRecipe(merge(table, self.changes)), self.registry)

    def assembled(self) -> Method:
        method = assemble(self.recipe(), Context(NAMES, load_encoder=tiny_teacher))
        method.place(self.device, self.dtype)
        return method

    def rehearsed(self) -> Method:
        method = self.assembled()
        rehearse(method, SIZE, self.device)
        return method

    @contextmanager
    def trainer(self, steps: int = STEPS, **options: Any) -> Iterator[Trainer]:
        """`options` are the trainer's."""
        with accelerating("fp16" if self.dtype == torch.float16 else "fp32", self.device.type) as (accelerator, _):
            yield Trainer(self.rehearsed(), self.recipe(), accelerator, steps, **options)


def batch_at(step: int) -> Batch:
    """This process's share of a made-up batch."""
    whole = synthetic_batch(IMAGES, SIZE, len(NAMES.domains), len(NAMES.classes), seed=step)
    return whole.take(torch.arange(IMAGES)[distributed.own_rows(IMAGES // distributed.processes())])


def advance(trainer: Trainer, steps: int) -> list[dict[str, Tensor]]:
    readings = (trainer.step(batch_at(trainer.done).to(trainer.device)) for _ in range(steps))
    return [{name: value.to(CPU, copy=True) for name, value in each.items()} for each in readings]


def graph_breaks(function: Any, *inputs: Any) -> list[str]:
    """Where torch.compile would have to fall back to Python."""
    torch._dynamo.reset()
    found = torch._dynamo.explain(function)(*inputs)
    torch._dynamo.reset()
    places = [
        f"{str(x.reason).splitlines()[0]} at {x.user_stack[-1].filename}:{x.user_stack[-1].lineno}"
        for x in found.break_reasons
    ]
    if not places and found.graph_count != 1:
        return ["somewhere that it does not name"]
    return places
