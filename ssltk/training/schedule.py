"""The learning rate at each step."""

import math
from dataclasses import dataclass

import torch

from ssltk.recipe import settings

PRETRAINED_HEAD_WARMUP = 0.15


@dataclass
class Plateau:
    """Divides the learning rate by 10 when the validation loss has not improved for more than `patience` checks."""

    patience: int
    best: float = 1e30
    stalled: int = 0
    factor: float = 1.0

    def observe(self, loss: float) -> None:
        improved = loss < self.best - 1e-4 * abs(self.best)
        self.best, self.stalled = (loss, 0) if improved else (self.best, self.stalled + 1)
        if self.stalled > self.patience:
            self.factor, self.stalled = self.factor / 10, 0


class Schedule:
    """A linear warm-up and then `name`. The encoder stands still for the heads' warm-up, and then has its own."""

    def __init__(self, name: str, options: settings.Schedule, lr: float, steps: int, pretrained: bool) -> None:
        self.name, self.lr, self.steps = name, lr, steps
        self.warmup = round(options.warmup * steps)
        head_warmup = options.head_warmup
        if head_warmup is None:
            head_warmup = PRETRAINED_HEAD_WARMUP if pretrained else 0.0
        self.encoder_start = int(head_warmup * steps)
        self.plateau = Plateau(options.patience)

    def apply(self, optimizer: torch.optim.Optimizer, step: int) -> float:
        """Set each group's rate for a step, counted from 0, and return the heads'."""
        for group in optimizer.param_groups:
            start = self.encoder_start if group.get("encoder") else 0
            group["lr"] = self.lr * group["lr_scale"] * self._factor(step, start, group.get("constant_lr", False))
        return self.lr * self._factor(step, 0, False)

    def _factor(self, step: int, start: int, constant: bool) -> float:
        if step < start + self.warmup:
            return max(step + 1 - start, 0) / max(self.warmup, 1)
        if constant:
            return 1.0
        if self.name != "cosine":
            return self.plateau.factor
        return (1 + math.cos(math.pi * (step - start - self.warmup) / (self.steps - start - self.warmup))) / 2
