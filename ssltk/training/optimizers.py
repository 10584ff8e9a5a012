"""A timm optimiser over the objective's parameters."""

import inspect
from collections.abc import Iterable
from typing import Any, cast

import timm.optim
import torch

from ssltk import console, patches
from ssltk.errors import OptionError, unknown
from ssltk.recipe import settings
from ssltk.training.objective import Objective

PRETRAINED_LR_SCALE = 0.1


def build_optimizer(objective: Objective, name: str, options: settings.Optimizer) -> torch.optim.Optimizer:
    cls = timm.optim.get_optimizer_class(name, bind_defaults=False)
    accepted = inspect.signature(cls.__init__).parameters  # type: ignore[misc]
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()):
        for key in options.args.keys() - accepted.keys():
            raise OptionError(f"optimizer.args.{key}", unknown("argument", key, list(accepted)[2:]))
    if timm.optim.get_optimizer_info(name).second_order:
        raise OptionError("optimizer.name", f"{name} needs second derivatives, which ssltk does not compute.")
    device = next(objective.parameters()).device
    fused = "fused" in accepted and cls in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
    fastest = {"fused": True} if fused and device.type in ("cpu", "cuda") else {}
    if not fastest and "foreach" in accepted:
        fastest = {"foreach": True}
    arguments = options.args if options.args.keys() & {"fused", "foreach"} else fastest | options.args
    groups = _parameter_groups(objective, options, "always_adapt" in accepted and "always_adapt" not in options.args)
    try:
        optimizer = timm.optim.create_optimizer_v2(groups, name, lr=options.lr, momentum=options.momentum, **arguments)
    except (ValueError, TypeError, AssertionError, ImportError) as error:
        raise OptionError("optimizer", f"timm cannot build {name}: {error}") from None
    for group in optimizer.param_groups:
        # Optimisers call it momentum, or the first of their betas.
        if group.get("no_momentum") and "momentum" in group:
            group["momentum"] = 0.0
        if group.get("no_momentum") and "betas" in group:
            group["betas"] = (0.0, *group["betas"][1:])
    if isinstance(optimizer, torch.optim.SGD):
        patches.start_momentum_at_zero(optimizer)
    return optimizer


def _parameter_groups(objective: Objective, options: settings.Optimizer, layerwise: bool) -> list[dict[str, Any]]:
    """`layerwise` is for LARS and LAMB, which timm would apply only where there is weight decay."""
    encoder, scale = objective.encoder, options.encoder_lr_scale
    if scale is None:
        scale = PRETRAINED_LR_SCALE if encoder.pretrained else 1.0
    special = [{"params": encoder.parameters(), "lr_scale": scale, "encoder": True}]
    special += [x | {"lr_scale": scale * x.get("lr_scale", 1), "encoder": True} for x in encoder.parameter_groups()]
    special += [group for term in objective.terms for group in term.criterion.parameter_groups()]
    own = {id(parameter): group for group in special for parameter in cast(Iterable, group["params"])}
    declared = {f"encoder.{name}" for name in encoder.no_weight_decay()}
    groups: dict[tuple, dict[str, Any]] = {}
    for name, parameter in sorted(objective.named_parameters(), key=lambda item: item[0]):
        if not parameter.requires_grad:
            continue
        exempt = parameter.ndim <= 1 or name.endswith(("_token", "pos_embed")) or name in declared
        decays = options.decay_all or not exempt
        group: dict[str, Any] = {"weight_decay": options.weight_decay if decays else 0.0, "lr_scale": 1.0}
        if layerwise:
            group["always_adapt"] = decays
        group |= {key: value for key, value in own.get(id(parameter), {}).items() if key != "params"}
        groups.setdefault(tuple(group.items()), {**group, "params": []})["params"].append(parameter)
    return list(groups.values())


def make_recordable(optimizer: torch.optim.Optimizer, device: torch.device) -> bool:
    """Whether it can take its rate from a tensor and count its steps on the device. If so, it now will."""
    if not (optimizer.defaults.get("fused") or ("capturable" in optimizer.defaults and device.type == "cuda")):
        return False
    vars(optimizer)["_warned_capturable_if_run_uncaptured"] = True  # It would warn of the warm-up steps.
    for group in optimizer.param_groups:
        if "capturable" in group:
            group["capturable"] = True
    return True


@torch.no_grad()
def step_unless_overflowed(optimizer: torch.optim.Optimizer) -> None:
    """What fp16's scaler does, without reading whether to: the update is made, and undone if a gradient overflowed."""
    parameters = [x for group in optimizer.param_groups for x in group["params"] if x.grad is not None]
    finite = torch.nn.utils.get_total_norm([x.grad for x in parameters], float("inf")).isfinite()
    states = [value for x in parameters for value in optimizer.state[x].values() if isinstance(value, torch.Tensor)]
    before = [(tensor, tensor.clone()) for tensor in (*parameters, *states)]
    optimizer.step()
    for tensor, old in before:
        torch.where(finite, tensor, old, out=tensor)


def portable_state(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Without the rates, which the schedule sets, and which may be tensors on the device."""
    state = optimizer.state_dict()
    return state | {"param_groups": [group | {"lr": 0.0} for group in state["param_groups"]]}


def load_state(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """How it computes is for this device to say, and not for the one that saved it."""
    sizes = [[len(group["params"]) for group in groups] for groups in (state["param_groups"], optimizer.param_groups)]
    if sizes[0] != sizes[1]:
        console.say("note", "the checkpoint's optimiser grouped the parameters otherwise, so this one starts afresh")
        return
    for saved, group in zip(state["param_groups"], optimizer.param_groups, strict=True):
        saved.update({key: group[key] for key in ("capturable", "fused", "foreach") if key in group})
    optimizer.load_state_dict(state)
