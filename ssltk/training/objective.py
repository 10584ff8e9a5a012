"""Encoder, head and constraints as one module: what Accelerate wraps and torch.compile sees."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from ssltk.contracts.batch import View
from ssltk.contracts.encoder import Encoder
from ssltk.contracts.step import Step
from ssltk.contracts.terms import Criterion, Head, Term
from ssltk.recipe.settings import Weighting
from ssltk.training.weights import Weight


class Weighted(nn.Module):
    """A head or a constraint with its weight. `name` is for the logs, and `key` is its place in the recipe."""

    def __init__(self, name: str, key: str, criterion: Criterion, weighting: Weighting) -> None:
        super().__init__()
        self.name, self.key, self.criterion, self.weight = name, key, criterion, Weight(weighting)
        self.has_critic = any(group.get("unweighted") for group in criterion.parameter_groups())

    def factor(self, progress: Tensor) -> Tensor:
        """A critic's gradient is recovered by dividing by this, so it must not be quite 0."""
        return self.weight(progress).clamp(min=1e-12) if self.has_critic else self.weight(progress)

    def unweight_gradients(self, progress: Tensor) -> None:
        if not self.has_critic:
            return
        groups = [group for group in self.criterion.parameter_groups() if group.get("unweighted")]
        if gradients := [x.grad for group in groups for x in group["params"] if x.grad is not None]:
            torch._foreach_div_(gradients, self.factor(progress).mean())

    def forward(self, step: Step) -> Term:
        usual = step.run_dtype
        if self.has_critic and usual == torch.float16:
            step.run_dtype = torch.float32  # A weight near 0 would take the critic's gradient below fp16's range.
        result = self.criterion(step)
        step.run_dtype = usual
        return result if isinstance(result, Term) else Term(result)


class Outcome(NamedTuple):
    loss: Tensor
    readings: dict[str, Tensor]
    """Detached scalars for the logs."""
    measures: dict[str, Tensor]
    cache: dict[str, Tensor]
    added_views: dict[str, View]


def untimed(section: str) -> AbstractContextManager[None]:
    return nullcontext()


class Objective(nn.Module):
    def __init__(
        self, encoder: Encoder, terms: Sequence[Weighted], groups: Sequence[Sequence[str]], domain_count: int
    ) -> None:
        """The first term is the head."""
        super().__init__()
        self.encoder = encoder
        self.by_key = nn.ModuleDict({term.key.replace(".", "/"): term for term in terms})
        self.groups: Mapping[str, Sequence[str]] = {view: list(group) for group in groups for view in group}
        self.domain_count, self.dtype = domain_count, torch.float32
        self.generator: torch.Generator | None = None
        self.read_layers: frozenset[str] | None = None
        """Those that the terms read in the rehearsal."""
        self.kept_layers: frozenset[str] | None = None
        self.timed: Callable[[str], AbstractContextManager[None]] = untimed

    @property
    def head(self) -> Head:
        return cast(Head, self.terms[0].criterion)

    @property
    def terms(self) -> list[Weighted]:
        return cast(list[Weighted], list(self.by_key.values()))

    def forward(
        self, views: dict[str, View], labels: Tensor, domains: Tensor, progress: Tensor, indices: Tensor | None = None
    ) -> Outcome:
        step = Step(self, views, labels, domains, progress, indices)
        losses, measures = [], {}
        readings: dict[str, Tensor] = {}
        with torch.autocast(labels.device.type, enabled=False):
            for weighted in self.terms:
                with self.timed(weighted.name):
                    term = weighted(step)
                    losses.append((weighted.factor(progress) * term.loss).sum())
                measures[weighted.key] = (term.loss if term.measure is None else term.measure).detach()
                readings.update(_readings(weighted, term))
        loss = torch.stack(losses).sum()
        cache = {key: value.detach() for key, value in step.cache.items()}
        added = {name: view for name, view in step.views.items() if name not in views}
        return Outcome(loss, {"loss": loss.detach(), **readings}, measures, cache, added)

    @torch.no_grad()
    def after_step(self, step: Step, measures: dict[str, Tensor]) -> None:
        for weighted in self.terms:
            with self.timed(weighted.name):
                weighted.criterion.after_step(step)
                if weighted.weight.bounded:
                    weighted.weight.ascend(measures[weighted.key])


def _readings(weighted: Weighted, term: Term) -> Iterator[tuple[str, Tensor]]:
    yield weighted.name, term.loss.detach().sum()
    values: dict[str, Any] = {"measure": term.measure, **term.logs}
    if weighted.weight.bounded:
        values |= {"measure": term.loss if term.measure is None else term.measure}
        values |= {"multiplier": weighted.weight.multiplier.clone()}
    for label, value in values.items():
        if value is None:
            continue
        value = value.detach().float()
        yield f"{weighted.name}/{label}", value.mean()
        if value.ndim == 1:
            for index in range(len(value)):
                yield f"{weighted.name}/{label}/{index}", value[index]
