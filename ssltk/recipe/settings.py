"""The tables of a recipe that belong to the core. docs/recipes.md explains each key."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from ssltk.errors import UserError
from ssltk.recipe.options import Share

SourceSpec = str | list[str] | dict[str, str | list[str]]
FolderLayout = Literal["auto", "flat", "class", "domain", "domain/class", "class/domain"]


@dataclass(frozen=True, kw_only=True)
class Data:
    train: SourceSpec | None = None
    val: SourceSpec | None = None
    layout: FolderLayout = "auto"
    balance_domains: bool = False
    cache: bool | Literal["auto"] = "auto"
    cache_gb: PositiveFloat = 4.0
    canvas: PositiveInt | None = None
    workers: NonNegativeInt | None = None
    shuffle: PositiveInt = 2000
    max_skipped: Share = 0.1
    columns: dict[str, str | int] = field(default_factory=dict)
    root: str | None = None
    minus_one: Literal["auto", "unlabelled", "class"] = "auto"
    channels: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)] | None = None
    range: tuple[float, float] | tuple[tuple[float, float], ...] | Literal["image"] | None = None
    align_domains: bool = False
    literal: bool = False


@dataclass(frozen=True, kw_only=True)
class Optimizer:
    lr: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 0.0
    decay_all: bool = False
    use_no_weight_decay: bool = True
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
    epochs: PositiveFloat | None = None
    steps: PositiveInt | None = None
    batch_size: Annotated[int, Field(ge=2)] = 256
    seed: int = 0
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    compile: bool | Literal["auto"] = "auto"
    replay: bool | Literal["auto"] = "auto"
    threads: PositiveInt | None = None
    checkpoint_every: PositiveInt | None = None
    log_every: PositiveInt = 10
    trackers: tuple[Literal["tensorboard", "wandb", "mlflow"], ...] = ()
    profile: bool = False
    noisy_teachers: bool = False

    def __post_init__(self) -> None:
        if self.epochs and self.steps:
            raise UserError("give epochs or steps, not both.")


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    train: SourceSpec | None = None
    val: SourceSpec | None = None
    layout: FolderLayout = "auto"
    max_images: Annotated[int, Field(ge=2)] = 50_000
    every: PositiveInt | None = None
    report: bool = True
    baselines: tuple[str, ...] = ()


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
