"""Accelerate's state and a JSON of counters. A checkpoint is written beside the last, renamed, and only then pruned."""

import pickle
import time
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from ssltk import files
from ssltk.errors import UserError

FORMAT = 1
COUNTERS = "counters.json"
SECONDS_BETWEEN = 120


class Checkpoints:
    def __init__(self, folder: Path, every: int | None) -> None:
        self.folder, self.every = folder, every
        self._next_at = time.monotonic() + SECONDS_BETWEEN

    def latest(self) -> Path | None:
        return max(self.folder.glob("step-*[0-9]"), default=None)

    def counters(self) -> dict[str, Any]:
        """Those of the latest checkpoint, or none."""
        latest = self.latest()
        return files.read_json(latest / COUNTERS, FORMAT) if latest else {}

    def due(self, step: int) -> bool:
        return step % self.every == 0 if self.every else time.monotonic() >= self._next_at

    def save(self, accelerator: Accelerator, model: nn.Module, counters: dict[str, Any]) -> None:
        started, step = time.monotonic(), counters["step"]
        _refuse_broken(model, step)
        target = self.folder / f"step-{step:09d}"
        with files.replacing(target) as draft:
            try:
                # Not safetensors, which cannot hold a plugin's extra state. It is loaded as plain data all the same.
                accelerator.save_state(str(draft), safe_serialization=False)
            except RuntimeError as error:  # How torch reports a failed write.
                raise OSError(f"is the disk full? ({str(error).splitlines()[0]})") from None
            files.write_json(draft / COUNTERS, {"format": FORMAT, **counters})
        for other in self.folder.iterdir():
            if other != target:
                files.remove(other)
        # However slow the disk is, saving takes at most a twentieth of the time.
        self._next_at = time.monotonic() + max(SECONDS_BETWEEN, 20 * (time.monotonic() - started))

    def load(self, accelerator: Accelerator) -> None:
        latest = self.latest()
        try:
            accelerator.load_state(str(latest))
        except (OSError, RuntimeError, ValueError, EOFError, pickle.UnpicklingError) as error:
            reason = " ".join(str(error).split())[:300]
            raise UserError(
                f"cannot resume from {latest}: it is damaged, or a plugin has changed ({reason})."
            ) from None


def _refuse_broken(model: nn.Module, step: int) -> None:
    # A plugin's own buffer may well hold an infinity, as a running minimum does.
    trained = {name for name, _ in model.named_parameters()}
    for name, value in model.state_dict().items():
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            broken = ~value.isfinite() if name in trained or ".running_" in name else value.isnan()
            if broken.any():
                raise UserError(
                    f"{name} is not finite at step {step}. The last checkpoint is untouched. "
                    'Lower optimizer.lr, or set optimizer.clip_norm or train.precision = "fp32".'
                )
