"""The checks of heads and constraints."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ssltk.contracts.step import Step
from ssltk.errors import OptionError
from ssltk.recipe.merge import Table
from ssltk.registry import Registry
from ssltk.testing.processes import in_two_processes
from ssltk.testing.replaying import check_on_a_gpu
from ssltk.testing.trial import (
    SIZE,
    SUBJECT,
    Trial,
    advance,
    batch_at,
    expect,
    graph_breaks,
    narrow_head,
    registry_with,
)
from ssltk.training.checkpoints import Checkpoints

VIEWS: list[Table] = [{"name": "rotations"}, {"name": "projective"}, {"name": "multi_view", "rotated": True}]


def check_constraint(cls: type, *, same_gradients: bool = False, **options: Any) -> list[str]:
    """Check a constraint under every installed head that offers what it reads, and return those heads' names.

    With `same_gradients`, two processes must also give the gradients of one, which needs `step.gather` wherever the
    loss mixes images.
    """
    registry = registry_with("constraint", cls)
    trials, refusals = {}, []
    for head in registry.names("head"):
        try:
            trials[head] = fitting_trial(
                registry, {"head": narrow_head(registry, head), "constraints": {SUBJECT: options}}
            )
        except OptionError as error:
            if error.key.startswith("constraints"):
                refusals.append(f"{error.problem} (under {head})")
    expect(trials, cls, f"every head refuses it: {' '.join(refusals[:3])}")
    for trial in trials.values():
        _check_finite(cls, trial)
    _check_term(cls, trials.get("byol") or next(iter(trials.values())), same_gradients)
    return list(trials)


def check_head(cls: type, *, same_gradients: bool = False, recipe: Table | None = None, **options: Any) -> None:
    """Check a head. `recipe` gives it what it cannot do without, such as {"encoder": {"name": "timm", ...}}."""
    registry = registry_with("head", cls)
    try:
        trial = fitting_trial(registry, {"head": {"name": SUBJECT, **options}, **(recipe or {})})
    except OptionError as error:
        raise AssertionError(f"{cls.__name__}: the rehearsal refuses it: {error}") from None
    _check_finite(cls, trial)
    _check_term(cls, trial, same_gradients)
    head = trial.rehearsed().objective.head
    offers = getattr(head, "projector", None) is not None
    expect(not offers or head.projection_dim, cls, "it has a projector, so set self.projection_dim to its width.")


def fitting_trial(registry: Registry, changes: Table) -> Trial:
    """With the first view generator that passes the rehearsal."""
    *others, last = (Trial(registry, {"views": {"size": SIZE, **views}, **changes}) for views in VIEWS)
    for trial in others:
        try:
            trial.rehearsed()
        except OptionError:
            continue
        return trial
    last.rehearsed()
    return last


def _check_term(cls: type, trial: Trial, same_gradients: bool) -> None:
    _check_gradients(cls, trial)
    _check_finite(cls, replace(trial, dtype=torch.bfloat16))
    check_on_a_gpu(cls, trial)
    _check_checkpoint(cls, trial)
    _check_processes(cls, trial, same_gradients)
    _check_compilation(cls, trial)


def _check_finite(cls: type, trial: Trial) -> None:
    with trial.trainer() as trainer:
        losses = torch.stack([readings[SUBJECT] for readings in advance(trainer, 2)])
    where = f"under {trial.changes['head']['name']}, in {trial.dtype}"
    expect(losses.isfinite().all(), cls, f"its loss is {losses.tolist()} {where}. Guard logs, roots and divisions.")


def _inputs(method: Any) -> tuple[Any, ...]:
    batch = batch_at(0)
    return method.views(batch, torch.Generator().manual_seed(0)), batch.labels, batch.domains, torch.tensor(0.5)


def _check_gradients(cls: type, trial: Trial) -> None:
    method = trial.rehearsed()
    objective = method.objective
    term = next(term for term in objective.terms if term.name == SUBJECT)
    loss = term(Step(objective, *_inputs(method))).loss.sum()
    if loss.requires_grad:
        loss.backward()
    reached = any(parameter.grad is not None for parameter in objective.encoder.parameters())
    expect(
        reached, cls, "no gradient reaches the encoder. Use step.features or step.projection, and do not detach them."
    )


def _check_checkpoint(cls: type, trial: Trial) -> None:
    with tempfile.TemporaryDirectory() as folder:
        checkpoints = Checkpoints(Path(folder))
        with trial.trainer() as trainer:
            advance(trainer, 2)
            checkpoints.save(trainer.state_dict())
            unbroken = [readings[SUBJECT] for readings in advance(trainer, 2)]
        with trial.trainer() as trainer:
            checkpoints.load(trainer.load_state_dict)
            resumed = [readings[SUBJECT] for readings in advance(trainer, 2)]
    advice = "Keep what changes in buffers (register_buffer) or in get_extra_state, and draw only with torch."
    expect(unbroken == resumed, cls, f"its loss differs after a checkpoint is restored. {advice}")


def _two_steps(trial: Trial) -> dict[str, dict[str, Tensor]]:
    """The gradients of the second step, which also depend on what the first step's `after_step` did."""
    gradients: dict[str, Tensor] = {}
    with trial.trainer() as trainer:
        parameters = dict(trainer.objective.named_parameters())
        trainer.optimizer.optimizer.register_step_pre_hook(
            lambda *_: gradients.update({name: x.grad.clone() for name, x in parameters.items() if x.grad is not None})
        )
        advance(trainer, 2)
    return {"gradients": gradients, "parameters": {name: x.detach() for name, x in parameters.items()}}


def _check_processes(cls: type, trial: Trial, same_gradients: bool) -> None:
    first, second = in_two_processes(partial(_two_steps, trial))
    for name, value in first["parameters"].items():
        advice = "Change parameters in after_step only from what step.gather gives."
        expect(value.equal(second["parameters"][name]), cls, f"two processes disagree on {name}. {advice}")
    if same_gradients:
        alone = _two_steps(trial)["gradients"]
        one, two = (torch.cat([part[name].flatten() for name in alone]) for part in (alone, first["gradients"]))
        gap = (one - two).norm() / one.norm()
        advice = "Use step.gather wherever the loss mixes images."
        if gap >= 1e-3 and _draws_globally(trial):
            advice = (
                "It draws from torch's global generator, which differs by process. Use step.random or step.generator."
            )
        expect(gap < 1e-3, cls, f"two processes' gradients differ from one's by {gap:.1%}. {advice}")


def _draws_globally(trial: Trial) -> bool:
    method = trial.rehearsed()
    method.objective.generator, before = torch.Generator(), torch.get_rng_state()
    method.objective(*_inputs(method))
    return not torch.get_rng_state().equal(before)


def _check_compilation(cls: type, trial: Trial) -> None:
    method = trial.rehearsed()
    breaks = graph_breaks(method.objective, *_inputs(method))
    advice = "Avoid .item(), `if tensor` and indexing by a mask; use torch.where, or multiply by the mask."
    expect(not breaks, cls, f"torch.compile breaks the graph: {'; '.join(breaks)}. {advice}")
