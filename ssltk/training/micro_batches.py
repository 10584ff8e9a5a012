"""A step in less memory, with the whole batch's loss and gradients, as in GradCache (Gao et al., 2021).

Each encoder's pass runs in parts, which keep no activations. The terms see the joined outputs, and the backward pass
computes each part again, one at a time. A term's own layers may mix images, so they are never split, but each block of
a stack, such as a decoder's, is computed again too.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

from ssltk.contracts.encoder import Encoder
from ssltk.layers import Frozen
from ssltk.training.objective import Objective

Layers = dict[str, Tensor]


@contextmanager
def in_micro_batches(objective: Objective, size: int | None, batch: int) -> Iterator[None]:
    """Meanwhile, any encoder in the objective takes `size` of the `batch` images at once, whoever calls it.

    With None, nothing changes. The backward pass may come later.
    """
    with ExitStack() as stack:
        if size is not None:
            stack.enter_context(_replacing(vars(objective), {"kept_layers": objective.read_layers}))
            for module in dict.fromkeys(_encoders_and_blocks(objective)):
                stack.enter_context(_replacing(vars(module), _passes_of(module, size, batch)))
        yield


def _encoders_and_blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in [module.module] if isinstance(module, Frozen) else module.children():
        is_block = isinstance(module, nn.Sequential | nn.ModuleList) and any(True for _ in child.children())
        if isinstance(child, Encoder) or (is_block and not _holds_an_encoder(child)):
            yield child
        else:
            yield from _encoders_and_blocks(child)


def _holds_an_encoder(module: nn.Module) -> bool:
    return any(isinstance(part, Encoder | Frozen) for part in module.modules())


def _passes_of(module: nn.Module, size: int, batch: int) -> dict[str, Callable[..., Any]]:
    if not isinstance(module, Encoder):
        return {"forward": partial(_recomputed, module, partial(_on_copies, module.forward))}
    whole: dict[str, Callable[..., Layers]] = {"forward": module.forward, "forward_masked": module.forward_masked}

    def split(name: str, *args: Any, **kwargs: Any) -> Layers:
        rows = len(tree_leaves((args, kwargs))[0])
        views = rows // batch if rows % batch == 0 else 1

        def part(images: slice, args: Any, kwargs: Any) -> Layers:
            args, kwargs = tree_map_only(Tensor, partial(_images_of, views, images), (args, kwargs))
            with _replacing(vars(module), whole):  # One of the two may call the other.
                return whole[name](*args, **kwargs)

        shares = _shares(rows // views, size, least=2 if has_batch_statistics(module) else 1)
        parts = [_recomputed(module, partial(part, images), args, kwargs) for images in shares]
        return {layer: _joined(views, [layers.pop(layer) for layers in parts]) for layer in list(parts[0])}

    return {name: partial(split, name) for name in whole}


def _on_copies(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A block may change its input in place, which its second pass must find as it was."""
    args, kwargs = tree_map_only(Tensor, Tensor.clone, (args, kwargs))
    return function(*args, **kwargs)


def has_batch_statistics(module: nn.Module) -> bool:
    return any(isinstance(part, nn.modules.batchnorm._BatchNorm) and part.training for part in module.modules())


def _shares(images: int, size: int, least: int) -> list[slice]:
    count = max(min(math.ceil(images / size), images // least), 1)
    return [slice(*ends) for ends in pairwise(index * images // count for index in range(count + 1))]


def _images_of(views: int, images: slice, rows: Tensor) -> Tensor:
    """Views that share a pass stay together, or BatchNorm's statistics would tell a pretext task which is which."""
    return rearrange(rearrange(rows, "(v b) ... -> v b ...", v=views)[:, images], "v b ... -> (v b) ...")


def _joined(views: int, parts: list[Tensor]) -> Tensor:
    return torch.cat([view for same_view in zip(*(x.chunk(views) for x in parts), strict=True) for view in same_view])


def _recomputed(module: nn.Module, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function of the module now, and again in the backward pass, with the same draws and buffers."""
    repeatable = all(isinstance(x, Tensor | int | float | str | None) for x in tree_leaves((args, kwargs)))
    if not (repeatable and torch.is_grad_enabled() and any(x.requires_grad for x in module.parameters())):
        return function(*args, **kwargs)
    torch.clear_autocast_cache()  # Parts that shared a cast weight would sum its gradient in half precision.
    training = [part for part in module.modules() if part.training and part._buffers]
    copies = [(part._buffers, tree_map_only(Tensor, Tensor.clone, part._buffers)) for part in training]

    def again() -> Any:
        return nullcontext(), _Again(copies)

    leaves = tree_leaves((args, kwargs))  # They tell torch which device's generator to rewind.
    return checkpoint(lambda *_: function(*args, **kwargs), *leaves, use_reentrant=False, context_fn=again)


class _Again(ExitStack):
    """The second pass gets copies of the buffers as the first found them, so that statistics count each image once."""

    def __init__(self, copies: list[tuple[dict[str, Any], dict[str, Any]]]) -> None:
        super().__init__()
        self.copies = copies

    def __enter__(self) -> "_Again":
        for buffers, before in self.copies:
            self.enter_context(_replacing(buffers, before))
        return self


@contextmanager
def _replacing(table: dict[str, Any], values: dict[str, Any]) -> Iterator[None]:
    before = {name: table[name] for name in values if name in table}
    table.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            del table[name]
        table.update(before)
