"""Which parts of a pretrained model train, and how fast."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ssltk.contracts.context import Context, no_such_layer
from ssltk.contracts.synthetic import synthetic_batch
from ssltk.errors import UserError


def freeze_through(model: nn.Module, stages: Sequence[str], last: bool | float | str) -> None:
    """Stop training up to a module, or a share of the stages. True stands for half of them."""
    if not isinstance(last, str):
        count = (len(stages) + 1) // 2 if last is True else min(round(last * len(stages)), len(stages) - 1)
        if count < 1:
            return
        last = stages[count - 1]
    modules = dict(model.named_modules())
    if last not in modules:
        raise UserError(f"freeze: {no_such_layer(last, dict.fromkeys(stages))}")
    names = list(modules)
    for name in names[: names.index(last)]:
        for parameter in modules[name].parameters(recurse=False):
            parameter.requires_grad_(False)
    modules[last].requires_grad_(False)


def stages_above(model: nn.Module, stages: Sequence[str]) -> dict[nn.Parameter, int]:
    """For each parameter, how many stages follow its own. What precedes the first stage counts as part of it."""
    found: dict[nn.Parameter, int] = {}
    above, current = len(stages) - 1, None
    for name, module in model.named_modules():
        if current and not name.startswith(f"{current}."):
            above, current = above - 1, None
        if name in stages:
            current = name
        found |= dict.fromkeys(module.parameters(recurse=False), max(above, 0))
    return found


@torch.no_grad()
def last_frozen_stage(encoder: Any, context: Context) -> str | None:
    """The last stage that training cannot change, if `run_after` can carry on from there. In eval mode."""
    stages = encoder.reader.stages if hasattr(encoder, "reader") else []
    if not stages:
        return None
    above = stages_above(encoder.model, stages)
    trained = 1 + max((count for parameter, count in above.items() if parameter.requires_grad), default=0)
    if trained >= len(stages):
        return None
    stage = stages[-1 - trained]
    layers = encoder(synthetic_batch(1, context.size, 0, channels=context.channels).pixels / 255)
    return stage if carries_on(encoder, stage, layers) else None


def last_equal_stage(one: Any, other: Any) -> str | None:
    """The last stage up to which two encoders have the same weights, as an adapted one and its start have."""
    if type(one) is not type(other) or not hasattr(one, "reader") or one.reader.stages != other.reader.stages:
        return None
    weights, found, inside = other.model.state_dict(), None, None
    for name, tensor in one.model.state_dict().items():
        if inside and not name.startswith(f"{inside}."):
            found, inside = inside, None
        if name not in weights or not torch.equal(tensor, weights[name]):
            break
        inside = inside or next((stage for stage in one.reader.stages if name.startswith(f"{stage}.")), None)
    else:
        return inside or found
    return found


@torch.no_grad()
def carries_on(encoder: Any, stage: str, layers: dict[str, Tensor]) -> bool:
    """Whether `run_after` gets from a stage among `layers` to the features among them."""
    try:
        return torch.allclose(run_after(encoder, stage, layers[stage]), layers["features"], rtol=1e-4, atol=1e-6)
    except Exception:  # Its stages take further arguments, or are not simply called in turn.
        return False


def run_after(encoder: Any, stage: str, output: Tensor) -> Tensor:
    """From a stage's output to the features, for a model whose stages, last norm and head follow each other."""
    model, stages = encoder.model, encoder.reader.stages
    for name in stages[stages.index(stage) + 1 :]:
        output = model.get_submodule(name)(output)
    for name in ("norm", "norm_pre"):
        if hasattr(model, name):
            return model.forward_head(getattr(model, name)(output))
    return model.forward_head(output)
