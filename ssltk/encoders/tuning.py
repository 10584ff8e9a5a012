"""Which parts of a pretrained model train, and how fast."""

from collections.abc import Sequence

from torch import nn

from ssltk.contracts.context import no_such_layer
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
    above, found, current = len(stages) - 1, {}, None
    for name, module in model.named_modules():
        if current and not name.startswith(f"{current}."):
            above, current = above - 1, None
        if name in stages:
            current = name
        found |= dict.fromkeys(module.parameters(recurse=False), max(above, 0))
    return found
