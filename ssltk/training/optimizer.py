"""A timm optimiser over the objective's parameters, and the schedule of its learning rate."""

import inspect
import math
import sys
from dataclasses import dataclass
from functools import partial
from typing import Any

import timm.optim
import torch

from ssltk.errors import OptionError, unknown
from ssltk.hardware import cpu_has_bf16
from ssltk.recipe import settings
from ssltk.training.objective import Objective

PRETRAINED_LR_SCALE, PRETRAINED_HEAD_WARMUP = 0.1, 0.15


def build_optimizer(objective: Objective, name: str, options: settings.Optimizer) -> torch.optim.Optimizer:
    cls = timm.optim.get_optimizer_class(name, bind_defaults=False)
    accepted = inspect.signature(cls.__init__).parameters  # type: ignore[misc]
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()):
        for key in options.args.keys() - accepted.keys():
            raise OptionError(f"optimizer.args.{key}", unknown("argument", key, list(accepted)[2:]))
    if timm.optim.get_optimizer_info(name).second_order:
        raise OptionError("optimizer.name", f"{name} needs second derivatives, which ssltk does not compute.")
    device = next(objective.parameters()).device
    if device.type == "cpu" and not cpu_has_bf16():
        _orthogonalise_in_fp32()
    fused = "fused" in accepted and cls in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
    fastest = {"fused": True} if fused and device.type in ("cpu", "cuda") else {}
    if not fastest and "foreach" in accepted:
        fastest = {"foreach": True}
    arguments = options.args if options.args.keys() & {"fused", "foreach"} else fastest | options.args
    groups = _parameter_groups(objective, options)
    try:
        optimizer = timm.optim.create_optimizer_v2(groups, name, lr=options.lr, momentum=options.momentum, **arguments)  # type: ignore[arg-type]
    except (ValueError, TypeError, AssertionError, ImportError) as error:
        raise OptionError("optimizer", f"timm cannot build {name}: {error}") from None
    for group in optimizer.param_groups:
        if group.get("no_momentum"):  # Optimisers call it momentum, or the first of their betas.
            group.update({"momentum": 0.0} if "momentum" in group else {})
            group.update({"betas": (0.0, *group["betas"][1:])} if "betas" in group else {})
    return optimizer


def _parameter_groups(objective: Objective, options: settings.Optimizer) -> list[dict[str, Any]]:
    scale = options.encoder_lr_scale
    if scale is None:
        scale = PRETRAINED_LR_SCALE if objective.encoder.pretrained else 1.0
    special = [{"params": objective.encoder.parameters(), "lr_scale": scale, "encoder": True}]
    special += [group for term in objective.terms for group in term.criterion.parameter_groups()]
    own = {id(parameter): group for group in special for parameter in group["params"]}  # type: ignore[attr-defined]
    groups: dict[tuple, dict[str, Any]] = {}
    for name, parameter in sorted(objective.named_parameters(), key=lambda item: item[0]):
        if parameter.requires_grad:
            # Biases, norms and a ViT's own tokens get no decay, and so no LARS adaptation.
            plain = parameter.ndim <= 1 or name.endswith(("_token", "pos_embed"))
            group = {"weight_decay": 0.0 if plain else options.weight_decay, "lr_scale": 1.0}
            group |= {key: value for key, value in own.get(id(parameter), {}).items() if key != "params"}  # type: ignore[misc]
            groups.setdefault(tuple(group.items()), {**group, "params": []})["params"].append(parameter)
    return list(groups.values())


def _orthogonalise_in_fp32() -> None:
    """timm's Muon has no option but bf16, which is many times slower on a CPU that lacks it."""
    muon: Any = sys.modules["timm.optim.muon"]
    muon.zeropower_via_newtonschulz = partial(muon.zeropower_via_newtonschulz, dtype=torch.float32)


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
        head_warmup = PRETRAINED_HEAD_WARMUP * pretrained if options.head_warmup is None else options.head_warmup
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
        if self.name != "cosine" or constant:
            return 1.0 if constant else self.plateau.factor
        return (1 + math.cos(math.pi * (step - start - self.warmup) / (self.steps - start - self.warmup))) / 2
