"""Weights load whole or not at all: each of the network's is found, and each stored one used, but a classifier's."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ssltk import patches
from ssltk.errors import UserError

MOST_NAMED = 4


def check_whole(name: str, missing: Iterable[str] = (), unused: Iterable[str] = (), other: Iterable[str] = ()) -> None:
    """`other` are the tensors that are stored in another shape than the network's."""
    kinds = {"They lack {}.": missing, "It has no place for {}.": unused, "It has another shape for {}.": other}
    problems = [text.format(_listed(names)) for text, keys in kinds.items() if (names := sorted(keys))]
    if problems:
        raise UserError(
            f"the weights of {name} do not fit the model. {' '.join(problems)} "
            "Check that its config.json and any args describe these weights, or set pretrained = false."
        )


@contextmanager
def loading_whole(name: str, with_classifier: Callable[[], nn.Module], any_patch: bool) -> Iterator[None]:
    """For timm. `with_classifier` builds the same model with one, which shows the names of its tensors.

    With `any_patch`, timm may resample the weights to another size of patch.
    """

    def check_patch(model: nn.Module, weights: dict[str, Any]) -> None:
        filters = {key: x for key, x in model.named_parameters() if x.ndim == 4 and key.startswith("patch_embed.")}
        other = [key for key, x in filters.items() if weights.get(key, x).shape[2:] != x.shape[2:]]
        check_whole(name, other=() if any_patch else other)

    def check_keys(model: nn.Module, keys: Any) -> None:
        unused = {key for key in keys.unexpected_keys if not key.startswith("AuxLogits.")}  # Inception's second one.
        if unused:
            with torch.random.fork_rng(devices=[]):
                unused -= with_classifier().state_dict().keys()
        check_whole(name, keys.missing_keys, unused)
        keys.unexpected_keys.clear()

    with patches.watching_timm_load(check_patch, check_keys):
        yield


def _listed(names: Sequence[str]) -> str:
    more = len(names) - MOST_NAMED
    return ", ".join(names[:MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")
