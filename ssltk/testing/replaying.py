"""The check of a component's claim that it is `replayable`."""

from typing import Any

import torch
from torch import Tensor, nn

from ssltk.hardware.devices import as_on_a_gpu
from ssltk.testing.emulation import EmulatedRecorder
from ssltk.testing.trial import CPU, Trial, advance, expect
from ssltk.training.rehearsal import rehearse
from ssltk.training.replay import WARM_UP

_STATE = "Keep it in a buffer and change that in place, or use step.progress. Or set replayable = False."


def check_replay(cls: type, trial: Trial) -> None:
    """Under an emulated CUDA graph, a component that makes the claim must give the readings of plain steps."""
    with as_on_a_gpu():
        method = trial.assembled()
        subjects = [part for part in (*method.views.modules(), *method.objective.modules()) if isinstance(part, cls)]
        if method.not_replayable() and not any(getattr(part, "replayable", False) for part in subjects):
            return
        for obstacle in rehearse(method, method.context.size, CPU, for_replay=True).obstacles:
            advice = "Use torch.where or multiply by a mask, and keep constants in buffers. Or set replayable = False."
            expect(False, cls, f"it says that it is replayable, but {obstacle}. {advice}")

        with trial.trainer() as trainer:
            plain = advance(trainer, 1)
            subjects = [x for x in (*trainer.views.modules(), *trainer.objective.modules()) if isinstance(x, cls)]
            before = _python_state(subjects)
            plain += advance(trainer, WARM_UP + 2)
        for name, value in _python_state(subjects).items():
            expect(before.get(name) == value, cls, f"it says that it is replayable, but changes {name}. {_STATE}")

        with trial.trainer(EmulatedRecorder()) as trainer:
            replayed = advance(trainer, len(plain))
    for one, other in zip(plain, replayed, strict=True):
        for name, value in one.items():
            same = torch.allclose(value, other[name], rtol=1e-3, atol=1e-5, equal_nan=True)
            problem = f"replayed steps give {other[name]:.6g} as '{name}', where plain ones give {value:.6g}"
            expect(same, cls, f"it says that it is replayable, but {problem}: Python holds some state. {_STATE}")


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
