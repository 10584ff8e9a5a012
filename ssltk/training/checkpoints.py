"""A run's state on disk. A checkpoint is written beside the last, renamed, and only then is the last one removed."""

import pickle
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ssltk import files
from ssltk.errors import Diverged, UserError

FORMAT = 2
COUNTERS = "counters.json"
TENSOR_FILES = {"model": "pytorch_model.bin", "optimizer": "optimizer.bin", "scaler": "scaler.pt"}
"""Not safetensors, which cannot hold a plugin's extra state. They are loaded as plain data all the same."""
SECONDS_BETWEEN = 120
EXPLODED = 100
"""How many times its largest starting weight a model's largest may be, for a diverged run to go back to it."""


class Checkpoints:
    def __init__(self, folder: Path, every: int | None = None) -> None:
        self.folder, self.every = folder, every
        self._next_at = time.monotonic() + SECONDS_BETWEEN

    def all(self) -> list[Path]:
        return sorted(path for path in self.folder.glob("step-*") if re.fullmatch(r"step-\d{9}", path.name))

    def latest(self) -> Path | None:
        return max(self.all(), default=None)

    def counters(self) -> dict[str, Any]:
        """All but the tensors of the latest checkpoint, or nothing."""
        latest = self.latest()
        counters = files.read_json(latest / COUNTERS, FORMAT) if latest else {}
        if counters.get("format") == 1 and ":" not in counters["data"]:  # A cached set's fingerprint had a dash.
            counters["data"] = f"{'cached' if '-' in counters['data'] else 'streamed'}:{counters['data']}"
        return counters

    def amend(self, **entries: Any) -> None:
        """Change some of the latest checkpoint's counters."""
        files.write_json(self.all()[-1] / COUNTERS, self.counters() | entries)

    def due(self, step: int) -> bool:
        return step % self.every == 0 if self.every else time.monotonic() >= self._next_at

    def save(self, state: dict[str, Any]) -> None:
        """While the state says that its weights have "exploded", the last checkpoint from before that is kept too."""
        started, target = time.monotonic(), self.folder / f"step-{state['step']:09d}"
        with files.replacing(target) as draft:
            draft.mkdir()
            for key in TENSOR_FILES.keys() & state.keys():
                try:
                    torch.save(state[key], draft / TENSOR_FILES[key])
                except RuntimeError as error:  # How torch reports a failed write.
                    raise OSError(f"is the disk full? ({str(error).splitlines()[0]})") from None
            counters = {key: value for key, value in state.items() if key not in TENSOR_FILES}
            files.write_json(draft / COUNTERS, {"format": FORMAT, **counters})
        for other in self.all():
            if other != target and (not state.get("exploded") or _has_exploded(other)):
                files.remove(other)
        # However slow the disk is, saving takes at most a twentieth of the time.
        self._next_at = time.monotonic() + max(SECONDS_BETWEEN, 20 * (time.monotonic() - started))

    def load(self, restore: Callable[[dict[str, Any]], None]) -> None:
        latest, state = self.latest(), self.counters()
        assert latest is not None
        try:
            for key, name in TENSOR_FILES.items():
                if key != "scaler" or (latest / name).exists():
                    state[key] = torch.load(latest / name, map_location="cpu", weights_only=True)
            restore(state)
        except (OSError, RuntimeError, ValueError, EOFError, pickle.UnpicklingError) as error:
            reason = " ".join(str(error).split())[:300]
            raise UserError(
                f"cannot resume from {latest}: it is damaged, or a plugin has changed ({reason})."
            ) from None

    def drop_exploded(self) -> None:
        """Such weights are finite, but no lower rate would bring them back."""
        for checkpoint in filter(_has_exploded, self.all()):
            files.remove(checkpoint)


def _has_exploded(checkpoint: Path) -> bool:
    return bool(files.read_json(checkpoint / COUNTERS, FORMAT).get("exploded"))


def largest_weight(model: nn.Module) -> float:
    return torch.nn.utils.get_total_norm([x for x in model.parameters() if x.numel()], float("inf")).item()


def check_finite(model: nn.Module, step: int) -> None:
    # A plugin's own buffer may well hold an infinity, as a running minimum does.
    trained = {name for name, _ in model.named_parameters()}
    for name, value in model.state_dict().items():
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            broken = ~value.isfinite() if name in trained or ".running_" in name else value.isnan()
            if broken.any():
                raise Diverged(f"{name} is not finite at step {step}")
