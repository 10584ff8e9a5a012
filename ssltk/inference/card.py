"""What is known of a model before it is built, and building it: from a timm name, a folder or a module."""

import copy
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ssltk import console
from ssltk.contracts.context import Context
from ssltk.contracts.encoder import Encoder
from ssltk.data.bands import Bands
from ssltk.data.records import as_digests
from ssltk.data.sources import open_source
from ssltk.encoders.adapter import TimmEncoder
from ssltk.encoders.export import TRAINED_LABELS, load_export, read_extras
from ssltk.encoders.model_names import export_folder, find_model, source_of
from ssltk.encoders.timm_models import is_export_of_format_1
from ssltk.errors import UserError
from ssltk.recipe.model_folders import LOCAL, weights_folder
from ssltk.recipe.options import validate
from ssltk.registry import Registry
from ssltk.runs import RunFolder

ModelName = str | os.PathLike[str] | nn.Module


class Card:
    def __init__(self, name: ModelName) -> None:
        if not isinstance(name, str | os.PathLike | nn.Module):
            kind = type(name).__name__
            raise UserError(f"the model is a {kind}. Give a run folder, a timm name or a torch.nn.Module.")
        self.name = name
        self.folder = None if isinstance(name, nn.Module) else export_folder(os.fspath(name))
        """Holds the weights."""
        around = self.folder and RunFolder(self.folder.resolve().parent)
        self.run = around if around and around.finished else None
        """The run that the weights lie in, as its encoder or as its start."""

    @property
    def named_run(self) -> RunFolder | None:
        """The run, if the name is that of its whole folder."""
        if isinstance(self.name, nn.Module) or not self.folder:
            return None
        path = Path(os.fspath(self.name).removeprefix(LOCAL)).expanduser()
        return None if path == self.folder else RunFolder(path)

    @cached_property
    def extras(self) -> dict[str, Any]:
        if isinstance(self.name, Encoder):
            return self.name.extras
        return read_extras(self.folder) if self.folder else {}

    @property
    def domain_means(self) -> dict[str, list[float]]:
        """Of the layer "features", if the model was scored with its domains aligned."""
        return self.extras.get("domain_means", {})

    @property
    def bands(self) -> Bands | None:
        """How it read its images. None for a download or a module."""
        if entries := self.extras.get("bands"):
            return Bands.from_json(entries)
        if self.folder and (self.named_run or is_export_of_format_1(self.folder)):  # It records nothing.
            return Bands.from_json(None)
        return None

    @cached_property
    def trained_labels(self) -> np.ndarray:
        """The digests, of their files or of their pixels, of the images whose labels it has trained on."""
        if not self.folder:
            return as_digests([])
        run = self.run if self.run and self.folder.resolve().name == self.run.encoder.name else None
        for file in [self.folder / TRAINED_LABELS, *([run.labelled] if run else [])]:  # The latter is format 2's.
            if file.exists():
                try:
                    return np.load(file).astype(np.int64)
                except (OSError, ValueError, EOFError) as error:
                    problem = f"cannot read {file}, which names the images that may not be scored"
                    raise UserError(f"{problem}: {error}") from None
        if not run:
            return as_digests([])
        stored = run.stored().table
        if stored.get("head", {}).get("name") != "supervised":
            return as_digests([])
        try:  # Format 1 remembered nothing but where the images were.
            data = stored["data"]
            return open_source(data["train"], data.get("layout", "auto"), split=None).labelled_digests()
        except UserError as error:
            console.say("note", f"{run} trained on labels, and any of those images would inflate its scores: {error}")
            return as_digests([])

    def build(
        self,
        size: int | None = None,
        channels: int | None = None,
        *,
        layers: Sequence[str] = (),
        any_size: bool = False,
        registry: Registry | None = None,
    ) -> Encoder:
        """The encoder in eval mode, on the CPU. No random state is consumed.

        `size` and `channels` are by default those that suit it. A model of RGB images is fitted to any other
        `channels`. `registry` knows the class of a run whose encoder is a plugin's.
        """
        if isinstance(self.name, Encoder):
            encoder = copy.deepcopy(self.name).cpu().eval()
            encoder.size = size or encoder.size or 224
            return encoder
        context = Context(any_size=any_size)
        if self.folder:
            cls, options, trained_size = self._as_trained(registry)
            if layers:
                options = options | {"layers": (*options.get("layers", ()), *layers)}
            if not issubclass(cls, TimmEncoder) or not (self.folder / "config.json").exists():
                return load_export(cls, self.folder, replace(context, size=trained_size), options, size)
            if channels in (None, find_model(self.folder).channels):
                return load_export(cls, self.folder, context, options, size)
        context = replace(context, size=size or 0, channels=channels or source_of(self.name).channels)
        model: Any = self.name
        with torch.random.fork_rng(devices=[]):
            return TimmEncoder(context, model=model, pretrained=True, layers=tuple(layers), freeze=False).eval()

    def _as_trained(self, registry: Registry | None) -> tuple[type[Encoder], dict[str, Any], int]:
        """The class, the options and the size in the run that the export lies in, if it lies in one."""
        if not self.run:
            return TimmEncoder, {}, 0
        stored = self.run.stored().table
        table = dict(stored["encoder"])
        name, size = table.pop("name"), self.run.read_results()["run"]["size"]
        if name == "timm":
            return TimmEncoder, table, size
        registry = registry or Registry()
        if name not in registry.names("encoder"):
            hint = f"Give the file that defines it, as plugins={(stored.get('plugins') or ['FILE.py'])[0]}"
            raise UserError(f"{self.run} has the encoder '{name}', which is not installed. {hint}.")
        cls = registry.find("encoder", name)
        return cls, validate(table, "encoder", cls)[0], size


def load_encoder(
    name: ModelName, size: int | None = None, channels: int | None = None, *, registry: Registry | None = None
) -> Encoder:
    """As `Context.load_encoder` gives a teacher."""
    return Card(name).build(size, channels, registry=registry)


def recorded_bands(starts: Iterable[object], teachers: Iterable[object]) -> Bands | None:
    """Among some options' values, a model's that has a range. A teacher of only some bands leaves the student all."""
    own, taught = ([x.bands for x in _cards(values) if x.bands and x.bands.ranges] for values in (starts, teachers))
    return next(iter(own + [bands for bands in taught if len(bands.channels) == bands.stored]), None)


def trained_labels_of(values: Iterable[object]) -> np.ndarray:
    """Of all those among some options' values that name a model's folder."""
    return np.concatenate([as_digests([]), *(card.trained_labels for card in _cards(values))])


def _cards(values: Iterable[object]) -> list[Card]:
    names = dict.fromkeys(os.fspath(value) for value in values if isinstance(value, str | os.PathLike) and value)
    return [Card(name) for name in names if weights_folder(name)]
