"""Load an encoder to use as it is: a baseline, a teacher, or the model that a command names."""

import copy
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ssltk.contracts.context import Context
from ssltk.contracts.encoder import Encoder
from ssltk.encoders.adapter import TimmEncoder, source_of
from ssltk.encoders.export import load_export
from ssltk.encoders.timm_models import export_folder, find_model
from ssltk.errors import UserError
from ssltk.recipe.options import validate
from ssltk.registry import Registry
from ssltk.runs import RunFolder


def load_encoder(
    model: str | os.PathLike[str] | nn.Module,
    size: int | None = None,
    channels: int | None = None,
    *,
    layers: Sequence[str] = (),
    registry: Registry | None = None,
) -> Encoder:
    """From a timm name, a run's or an export's folder, or a module, to an encoder in eval mode, on the CPU.

    `size` and `channels` are by default those that suit it. A model of RGB images is fitted to any other `channels`.
    `registry` knows the class of a run whose encoder is a plugin's. No random state is consumed.
    """
    if isinstance(model, Encoder):
        encoder = copy.deepcopy(model).cpu().eval()
        encoder.size = size or encoder.size or 224
        return encoder
    if not isinstance(model, nn.Module) and (folder := export_folder(os.fspath(model))):
        cls, options, context = _as_trained(folder, registry)
        if layers:
            options = options | {"layers": (*options.get("layers", ()), *layers)}
        if cls is not TimmEncoder or not (folder / "config.json").exists():
            return load_export(cls, folder, context, options, size)
        if channels in (None, find_model(folder).channels):
            return load_export(cls, folder, Context(), options, size)
    context = Context(size=size or 0, channels=channels or source_of(model).channels)
    with torch.random.fork_rng(devices=[]):
        return TimmEncoder(context, model=model, pretrained=True, layers=tuple(layers), freeze=False).eval()  # type: ignore[arg-type]


def _as_trained(folder: Path, registry: Registry | None) -> tuple[type[Encoder], dict[str, Any], Context]:
    """The class and the options of the run that an export lies in, if it lies in one."""
    run = RunFolder(folder.absolute().parent)
    if not run.finished:
        return TimmEncoder, {}, Context()
    stored = run.stored().table
    table = dict(stored["encoder"])
    name, context = table.pop("name"), Context(size=run.read_results()["run"]["size"])
    if name == "timm":
        return TimmEncoder, table, context
    registry = registry or Registry()
    if name not in registry.names("encoder"):
        hint = f"Give the file that defines it, as plugins={(stored.get('plugins') or ['FILE.py'])[0]}"
        raise UserError(f"{run} has the encoder '{name}', which is not installed. {hint}.")
    cls = registry.find("encoder", name)
    return cls, validate(table, "encoder", cls)[0], context
