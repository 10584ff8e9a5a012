"""Encoder, head and constraints as one module: what Accelerate wraps and torch.compile sees."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ssltk.contracts.batch import View
from ssltk.contracts.encoder import Encoder
from ssltk.contracts.step import Step, Wiring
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
        result = self.criterion(step)
        return result if isinstance(result, Term) else Term(result)


class Outcome(NamedTuple):
    loss: Tensor
    readings: dict[str, Tensor]
    """Detached scalars for the logs."""
    measures: dict[str, Tensor]
    cache: dict[str, Tensor]


class Objective(nn.Module):
    def __init__(
        self, encoder: Encoder, terms: Sequence[Weighted], groups: Sequence[Sequence[str]], domain_count: int
    ) -> None:
        """The first term is the head."""
        super().__init__()
        head = terms[0].criterion
        assert isinstance(head, Head)
        self.encoder = encoder
        self.by_key = nn.ModuleDict({term.key.replace(".", "/"): term for term in terms})
        self.wiring = Wiring(encoder, head, groups, domain_count)

    @property
    def terms(self) -> list[Weighted]:
        return list(self.by_key.values())  # type: ignore[arg-type]

    def forward(self, views: dict[str, View], labels: Tensor, domains: Tensor, progress: Tensor) -> Outcome:
        step = Step(self.wiring, views, labels, domains, progress)
        losses, measures = [], {}
        readings: dict[str, Tensor] = {}
        with torch.autocast(labels.device.type, enabled=False):
            for weighted in self.terms:
                with self.wiring.timed(weighted.name):
                    term = weighted(step)
                    losses.append((weighted.factor(progress) * term.loss).sum())
                measures[weighted.key] = (term.loss if term.measure is None else term.measure).detach()
                readings.update(_readings(weighted, term))
        loss = torch.stack(losses).sum()
        cache = {key: value.detach() for key, value in step.cache.items()}
        return Outcome(loss, {"loss": loss.detach(), **readings}, measures, cache)

    @torch.no_grad()
    def after_step(self, step: Step, measures: dict[str, Tensor]) -> None:
        for weighted in self.terms:
            with self.wiring.timed(weighted.name):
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
