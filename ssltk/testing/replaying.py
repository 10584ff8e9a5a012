"""Under the stand-in GPU, a component must keep to its device, and be `replayable` if it says so."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ssltk.errors import OptionError
from ssltk.recipe.merge import merge
from ssltk.testing.gpu.card import CUDA
from ssltk.testing.gpu.driver import stand_in_gpu
from ssltk.testing.trial import Trial, advance, expect
from ssltk.training.rehearsal import rehearse
from ssltk.training.replay import WARM_UP

_STATE = "Keep it in a buffer and change that in place, or use step.progress. Or set replayable = False."
_CLAIM = "it says that it is replayable, but"


def check_on_a_gpu(cls: type, trial: Trial) -> None:
    trial = replace(trial, changes=merge(trial.changes, {"train": {"replay": True}}), device=CUDA)
    with stand_in_gpu():
        method = trial.assembled()
        subjects = [part for part in (*method.views.modules(), *method.objective.modules()) if isinstance(part, cls)]
        claims = not method.not_replayable() or any(getattr(part, "replayable", False) for part in subjects)
        try:
            obstacles = rehearse(method, method.context.size, CUDA, for_replay=claims).obstacles
        except (RuntimeError, TypeError) as error:
            advice = "Keep constants in buffers, and make other tensors with device= that of the step's."
            raise AssertionError(f"{cls.__name__}: it fails on a GPU ({error}). {advice}") from error
        for obstacle in obstacles:
            advice = "Use torch.where or multiply by a mask, and keep constants in buffers. Or set replayable = False."
            expect(False, cls, f"{_CLAIM} {obstacle}. {advice}")
        if claims:
            _check_replay(cls, trial)


def _check_replay(cls: type, trial: Trial) -> None:
    """A run's own check, and one for state that would show in the loss only later."""
    with trial.trainer(replay=True) as trainer:
        advance(trainer, 1)
        subjects = [x for x in (*trainer.views.modules(), *trainer.objective.modules()) if isinstance(x, cls)]
        before = _python_state(subjects)
        advance(trainer, WARM_UP - 1)
        for name, value in _python_state(subjects).items():
            expect(before.get(name) == value, cls, f"{_CLAIM} changes {name}. {_STATE}")
        try:
            advance(trainer, 1)
        except OptionError as error:
            problem = error.problem.rpartition(". Set it")[0]
            raise AssertionError(f"{cls.__name__}: {_CLAIM} {problem}. Python may hold some state. {_STATE}") from error


def _python_state(components: list[Any]) -> dict[str, Any]:
    """What a replay would never change again: plain attributes, and which tensor each buffer's name refers to."""
    state: dict[str, Any] = {}
    for component in components:
        for path, part in component.named_modules(prefix="self"):
            state |= {f"{path}.{name}": _Same(x) for name, x in part.named_buffers(recurse=False)}
            own = vars(part).keys() - vars(nn.Module()).keys()
            state |= {f"{path}.{name}": _snapshot(vars(part)[name]) for name in own}
    return state


def _snapshot(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _snapshot(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_snapshot(item) for item in value]
    if isinstance(value, Tensor):
        return _Same(value)
    return value if isinstance(value, int | float | str) else None


class _Same:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.tensor is self.tensor
