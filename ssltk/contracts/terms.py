"""The contracts of heads and constraints: the terms of the objective."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor, nn

from ssltk.contracts.batch import Batch
from ssltk.contracts.context import Context, not_offered

if TYPE_CHECKING:
    from ssltk.contracts.step import Step


@dataclass(frozen=True)
class Term:
    """A loss of shape [] or [K]. The K parts are summed, and a bound gives each a multiplier of its own."""

    loss: Tensor
    measure: Tensor | None = None
    """What `at_most` and `at_least` bound, in the loss's shape. The default is the loss."""
    logs: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Scatter:
    """Vectors for the report to draw in two dimensions, coloured by group."""

    title: str
    points: Tensor
    groups: Tensor
    names: tuple[str, ...]


class Criterion(nn.Module):
    """What heads and constraints have in common."""

    default_weight: ClassVar[float] = 1.0
    default_ramp: ClassVar[float] = 0.0
    replayable: bool = False
    """Whether it keeps no state in Python and reads no tensor's value, so that it may be recorded."""

    def __init__(self, context: Context | None = None) -> None:
        super().__init__()

    def forward(self, step: "Step") -> Tensor | Term:
        """The loss, computed with autocast off."""
        raise NotImplementedError

    def prepare(self, batches: Iterable[Batch]) -> None:
        """Runs without gradients before training starts or resumes, if the set is cached: the place to compute
        something once for each image. The batches are all its canvases, in the order of `Step.indices`.
        """

    def calibrate(self, batches: Iterable[Batch]) -> None:
        """Runs after `prepare`, for any set. The batches are a fixed sample of its canvases, read only on demand."""

    def after_step(self, step: "Step") -> None:
        """Runs without gradients after each optimiser step: the place for averages, queues and centres."""

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Settings for some of the parameters: "params" with "lr_scale", "constant_lr" or "weight_decay".

        For a critic, "unweighted" makes them learn as if the term's weight were 1, and "no_momentum" without lag.
        """
        return []

    def review(self, logs: dict[str, float], scores: dict[str, Any]) -> list[str]:
        """Notes for the user, from the run's results and from its own logs' means over the last tenth of the steps.

        `logs` also has "loss", "measure" if there is one, and "at_most" or "at_least" if the recipe sets it.
        """
        return []

    def scatter(self, step: "Step") -> Scatter | None:
        """Optionally, something to show in the report. It is asked for after training."""
        return None


class Constraint(Criterion):
    """A further term of the objective. It works under any head that offers what it reads."""


class Head(Criterion):
    """The pretext task. It may offer constraints a `projector` (with `projection_dim`), a `predictor` and a target."""

    projection_dim: int | None = None

    def project(self, features: Tensor) -> Tensor:
        return self._offered("projector")(features)

    def predict(self, projection: Tensor) -> Tensor:
        return self._offered("predictor")(projection)

    def target(self, step: "Step", view: str) -> Tensor:
        """What a view's prediction is pulled towards. It runs under autocast, and its result is detached."""
        raise not_offered("target")

    def target_layers(self, step: "Step", view: str) -> dict[str, Tensor]:
        """The named layers of the encoder that makes the target. It runs under autocast, once for each view."""
        raise not_offered("target encoder")

    def _offered(self, part: str) -> nn.Module:
        module = getattr(self, part, None)
        if module is None:
            raise not_offered(part)
        return module
