"""Open what a command calls MODEL: a finished run, an exported folder, a timm model's name, or a module."""

import copy
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ssltk import console
from ssltk.contracts.context import Context
from ssltk.contracts.encoder import WEIGHTS, Encoder
from ssltk.data.bands import RGB, Bands, bands_for, choose_bands
from ssltk.data.sources import Source, open_source
from ssltk.encoders.export import read_extras
from ssltk.encoders.layer_shapes import measure_layers
from ssltk.encoders.loading import load_encoder
from ssltk.encoders.timm_models import export_folder
from ssltk.errors import OptionError, UserError, unknown
from ssltk.hardware.devices import choose_device, to_channels_last
from ssltk.recipe.merge import Table, leaves
from ssltk.recipe.reader import MergedRecipe, Overrides, parse_overrides
from ssltk.recipe.resolved import Recipe
from ssltk.recipe.settings import Data
from ssltk.registry import Registry
from ssltk.runs import RunFolder

ModelName = str | os.PathLike[str] | nn.Module
CHANGEABLE = ("data", "evaluation", "evaluators", "encoder.layers", "views.size", "train.threads", "plugins", "output")
USUAL_EVALUATORS: Table = {"knn": {}, "linear": {}, "rankme": {}}
_OF_ONE_SET = ("layout", "columns", "root", "minus_one", "literal")


@dataclass
class Model:
    name: ModelName
    encoder: Encoder
    """In eval mode, on `device`."""
    device: torch.device
    recipe: Recipe
    context: Context
    bands: Bands


def read_settings(name: ModelName, overrides: Overrides, *, with_evaluators: bool = False) -> Recipe:
    """A run's own plugin files are never run: a folder that somebody sent is data. Name them again in `plugins`."""
    changes = parse_overrides(overrides)
    for key, _ in leaves(changes):
        if not any(f"{key}.".startswith(f"{known}.") for known in CHANGEABLE):
            raise OptionError(key, f"nothing is trained here, so this is an {unknown('key', key, CHANGEABLE)}")
    registry = Registry(MergedRecipe().changed(changes, None).table.get("plugins") or [])
    if run := _run_folder(name):
        merged = _of_run(run, registry, with_evaluators)
    else:
        aligned = bool(_extras(name).get("domain_means"))
        merged = MergedRecipe({"data": {"align_domains": aligned}, "evaluators": USUAL_EVALUATORS})
    merged = merged.changed(changes, None)
    with merged.locating():
        return Recipe(merged, registry)


def open_images(name: ModelName, recipe: Recipe, spec: Any, *, labelled: bool = False) -> Source:
    """How a run's own set is laid out says nothing about another, which is read by the command's settings alone."""
    data = recipe.data
    if not any(_same_place(spec, own) for own in (data.train, data.val)):
        data = replace(data, **{key: getattr(Data(), key) for key in _OF_ONE_SET if not _is_given(recipe, key)})
    if labelled:
        return open_source(spec, data.layout, data)
    data = replace(data, columns={role: column for role, column in data.columns.items() if role != "label"})
    if not data.align_domains:
        return open_source(spec, "flat" if data.layout == "auto" else data.layout, data, split=None)
    source = open_source(spec, data.layout, data, split=None)
    known = _extras(name).get("domain_means", {})
    if data.layout == "auto" and source.counted and not source.domains and known.keys() & set(source.classes):
        return open_source(spec, "domain", data, split=None)
    return source


def load_model(name: ModelName, recipe: Recipe, source: Source | None) -> Model:
    """`source` decides the bands of a model that recorded none."""
    with recipe.merged.locating():
        bands, device = _choose_bands(name, recipe.data, source), choose_device()
        size, layers = recipe.merged.table.get("views", {}).get("size"), recipe.encoder.options.get("layers", ())
        if not isinstance(size, int | None):
            raise OptionError("views.size", "give a number of pixels. The model's own size is the default.")
        own = copy.deepcopy(name) if isinstance(name, Encoder) else name  # Any other module is copied as it is loaded.
        channels = bands.count if source or bands != RGB else None
        encoder = load_encoder(own, size, channels, layers=layers, registry=recipe.registry)
        to_channels_last(encoder.to(device))
        size, channels = encoder.size, getattr(encoder, "channels", bands.count)
        context = Context(
            size=size, views={"x1": size}, layers=measure_layers(encoder, size, channels), channels=channels
        )
        return Model(name, encoder, device, recipe, context, bands)


def _choose_bands(name: ModelName, data: Data, source: Source | None) -> Bands:
    recorded = _recorded_bands(name)
    if source is None:
        return recorded or RGB
    if recorded and not (data.channels or data.range):
        return bands_for(recorded, source)
    if recorded and recorded.ranges and not data.channels and data.range != "image":
        data = replace(data, channels=recorded.channels)
    bands = choose_bands(source, data)
    if recorded and bands.count != recorded.count:
        problem = f"this model was trained on {recorded.count} channels, and {bands.count} are chosen."
        raise OptionError("data.channels", problem)
    if bands != RGB:
        console.say("bands", str(bands))
    if not recorded and bands.count != 3 and not isinstance(name, nn.Module):
        fix = "To choose three, set data.channels=[R,G,B]"
        console.say("note", f"the model's first layer is spread over {bands.count} bands that it never saw. {fix}")
    return bands


def _recorded_bands(name: ModelName) -> Bands | None:
    """None for a download or a module. An export of format 1 records nothing, and holds only the model's own files."""
    if entries := _extras(name).get("bands"):
        return Bands.from_json(entries)
    folder = None if isinstance(name, nn.Module) else export_folder(os.fspath(name))
    if folder and (_run_folder(name) or {x.name for x in folder.glob("[!.]*")} <= {"config.json", WEIGHTS}):
        return Bands.from_json(None)
    return None


def _extras(name: ModelName) -> dict[str, Any]:
    if isinstance(name, nn.Module):
        return name.extras if isinstance(name, Encoder) else {}
    folder = export_folder(os.fspath(name))
    return read_extras(folder) if folder else {}


def _run_folder(name: ModelName) -> RunFolder | None:
    if isinstance(name, nn.Module):
        return None
    if not isinstance(name, str | os.PathLike):
        raise UserError(f"the model is a {type(name).__name__}. Give a run folder, a timm name or a torch.nn.Module.")
    run = RunFolder(Path(name))
    return run if os.path.isfile(run.recipe) else None


def _of_run(run: RunFolder, registry: Registry, with_evaluators: bool) -> MergedRecipe:
    run.read_results()  # Refuses a run that has not finished.
    stored = run.stored()
    table = {key: stored.table[key] for key in ("format", "data", "evaluation", "evaluators")}
    # The export has the bands that these led to. What is left in them is what the command asks for.
    table["data"] = {key: value for key, value in table["data"].items() if key not in ("channels", "range")}
    for key, evaluator in list(table["evaluators"].items()):
        if evaluator["name"] not in registry.names("evaluator"):
            del table["evaluators"][key]
            if with_evaluators:
                hint = f"Give the file that defines it, as plugins={(stored.table.get('plugins') or ['FILE.py'])[0]}"
                console.say("note", f"the run's evaluator '{key}' is not installed, and is left out. {hint}")
    return MergedRecipe(table, stored.origins)


def _is_given(recipe: Recipe, key: str) -> bool:
    origins = recipe.merged.origins.items()
    return any(origin is None and f"{name}.".startswith(f"data.{key}.") for name, origin in origins)


def _same_place(one: Any, other: Any) -> bool:
    places = [x for x in (one, other) if isinstance(x, str | os.PathLike)]
    return len(places) == 2 and os.path.realpath(one) == os.path.realpath(other)
