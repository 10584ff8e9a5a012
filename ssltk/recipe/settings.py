"""The tables of a recipe that belong to the core. docs/recipes.md explains each key."""

from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any, Literal, get_type_hints

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from ssltk.errors import UserError
from ssltk.recipe.marks import Clears, Mark
from ssltk.recipe.options import Share

SourceSpec = str | list[str] | dict[str, str | list[str]]
FolderLayout = Literal["auto", "flat", "class", "domain", "domain/class", "class/domain"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
INCIDENTAL, SCORING, PATH, MODEL = Mark.INCIDENTAL, Mark.SCORING, Mark.PATH, Mark.MODEL
INFERENCE, OF_ONE_SET = Mark.INFERENCE, Mark.OF_ONE_SET


@dataclass(frozen=True, kw_only=True)
class Data:
    train: Annotated[SourceSpec | None, PATH, Clears(("val", "layout"))] = None
    val: Annotated[SourceSpec | None, PATH, SCORING] = None
    layout: Annotated[FolderLayout, OF_ONE_SET] = "auto"
    balance_domains: bool = False
    cache: bool | Literal["auto"] = "auto"
    cache_gb: PositiveFloat = 4.0
    canvas: PositiveInt | None = None
    workers: Annotated[NonNegativeInt | None, INCIDENTAL] = None
    shuffle: PositiveInt = 2000
    max_skipped: Annotated[Share, INCIDENTAL] = 0.1
    columns: Annotated[dict[str, str | int], OF_ONE_SET] = field(default_factory=dict)
    root: Annotated[str | None, PATH, OF_ONE_SET] = None
    minus_one: Annotated[Literal["auto", "unlabelled", "class"], OF_ONE_SET] = "auto"
    spelling: Annotated[Literal["auto", "exact", "cells"], OF_ONE_SET] = "auto"
    channels: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)] | None = None
    range: tuple[float, float] | tuple[tuple[float, float], ...] | Literal["image"] | None = None
    align_domains: Annotated[bool, SCORING] = False


@dataclass(frozen=True, kw_only=True)
class Optimizer:
    lr: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 0.0
    decay_all: bool = False
    momentum: Share = 0.9
    clip_norm: PositiveFloat | None = None
    encoder_lr_scale: NonNegativeFloat | None = None
    args: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Schedule:
    warmup: Share = 0.05
    head_warmup: Annotated[float, Field(ge=0, lt=1)] | None = None
    every: PositiveInt | None = None
    patience: NonNegativeInt = 3
    resolution: Annotated[tuple[Annotated[float, Field(gt=0, le=1)], ...], Field(min_length=1)] = (1.0,)

    def __post_init__(self) -> None:
        if self.resolution[-1] != 1:
            raise UserError("resolution must end in 1.0, since the encoder is scored and exported at the full size.")


@dataclass(frozen=True, kw_only=True)
class Train:
    epochs: Annotated[PositiveFloat | None, Clears(("steps",))] = None
    steps: Annotated[PositiveInt | None, Clears(("epochs",))] = None
    batch_size: Annotated[int, Field(ge=2)] = 256
    micro_batch: Annotated[PositiveInt | Literal["auto"], INCIDENTAL] = "auto"
    sync_batch_norm: bool = True
    seed: int = 0
    device: Annotated[str, INCIDENTAL, INFERENCE] = "auto"
    precision: Annotated[Precision, INFERENCE] = "auto"
    compile: Annotated[bool | Literal["auto"], INCIDENTAL] = "auto"
    replay: Annotated[bool | Literal["auto"], INCIDENTAL] = "auto"
    threads: Annotated[PositiveInt | None, INCIDENTAL, INFERENCE] = None
    checkpoint_every: Annotated[PositiveInt | None, INCIDENTAL] = None
    log_every: Annotated[PositiveInt, INCIDENTAL] = 10
    trackers: Annotated[tuple[Literal["tensorboard", "wandb", "mlflow"], ...], INCIDENTAL] = ()
    profile: Annotated[bool, INCIDENTAL] = False

    def __post_init__(self) -> None:
        if self.epochs and self.steps:
            raise UserError("give epochs or steps, not both.")


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    train: Annotated[SourceSpec | None, PATH, Clears(("val", "layout"))] = None
    val: Annotated[SourceSpec | None, PATH] = None
    layout: FolderLayout = "auto"
    max_images: Annotated[int, Field(ge=2)] = 50_000
    every: Annotated[PositiveInt | None, INCIDENTAL] = None
    report: Annotated[bool, INCIDENTAL] = True
    baselines: Annotated[tuple[str, ...], MODEL] = ()
    keep_best: bool = False


@dataclass(frozen=True, kw_only=True)
class Weighting:
    """The options that every head and constraint has."""

    weight: NonNegativeFloat = 1.0
    ramp: Share = 0.0
    at_most: float | None = None
    at_least: float | None = None
    dual_rate: PositiveFloat = 0.1

    def __post_init__(self) -> None:
        if self.at_most is not None and self.at_least is not None:
            raise UserError("give at_most or at_least, not both: a weight pushes a measure one way.")


@dataclass(frozen=True, kw_only=True)
class Readout:
    """The options that every evaluator has."""

    layers: Annotated[tuple[str, ...], Field(min_length=1)] | str = ("features",)
    pool: Literal["average", "max"] = "average"
    pool_to: PositiveInt | None = None

    @property
    def layer_names(self) -> tuple[str, ...]:
        return (self.layers,) if isinstance(self.layers, str) else self.layers


@dataclass(frozen=True, kw_only=True)
class Nothing:
    """The options that the other components have in common."""


class _Views:
    size: Annotated[int, INFERENCE]


class _Encoder:
    model: Annotated[str, MODEL, Clears(("args",), if_changed=True)]  # Or resnet50 would get a narrow model's widths.
    layers: Annotated[tuple[str, ...], INFERENCE]
    framing: Annotated[str, INFERENCE]
    checkpointing: Annotated[bool, INCIDENTAL]


class _Component:
    teacher: Annotated[str, MODEL]


class _Recipe:
    """The tree of marked keys. Of a component's table, which its class validates, only those that the core knows."""

    format: Annotated[int, INCIDENTAL]
    plugins: Annotated[list[str], PATH, INCIDENTAL, INFERENCE]
    output: Annotated[str, PATH, INFERENCE]
    data: Annotated[Data, INFERENCE]
    views: _Views
    encoder: _Encoder
    evaluators: Annotated[_Component, SCORING, INFERENCE]
    evaluation: Annotated[Evaluation, SCORING, INFERENCE]
    train: Train


@cache
def marks_of(key: str) -> frozenset[Mark]:
    """Those of a dotted key, and of the tables that it lies in."""
    parts = tuple(key.split("."))
    return frozenset(x for end in range(len(parts)) for x in _notes_on(parts[: end + 1]) if isinstance(x, Mark))


def cleared_by(path: tuple[str, ...], changed: bool) -> list[str]:
    """The inherited keys of the same table that setting a key drops."""
    rules = [note for note in _notes_on(path) if isinstance(note, Clears)]
    return [key for rule in rules if changed or not rule.if_changed for key in rule.keys]


def keys_marked(mark: Mark) -> list[str]:
    inner = [(key, name) for key, hint in _hints(_Recipe).items() for name in _hints(_table_in(hint))]
    return [".".join(path) for path in [*((key,) for key in _hints(_Recipe)), *inner] if mark in _notes_on(path)]


def _notes_on(path: tuple[str, ...]) -> tuple[object, ...]:
    hint = _hints(_Recipe).get(path[0])
    if len(path) > 1:
        own = _hints(_table_in(hint)).get(path[1]) if len(path) == 2 else None
        hint = own or _hints(_Component).get(path[-1])
    return getattr(hint, "__metadata__", ())


def _table_in(hint: Any) -> type:
    table = getattr(hint, "__origin__", hint)
    return table if isinstance(table, type) else Nothing


@cache
def _hints(table: type) -> dict[str, Any]:
    return get_type_hints(table, include_extras=True)
