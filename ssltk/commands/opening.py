"""Open what a command calls MODEL: a finished run, an exported folder, or a timm model's name."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from ssltk import console, hardware
from ssltk.contracts.context import Context
from ssltk.contracts.encoder import Encoder
from ssltk.encoders.measuring import measure_layers
from ssltk.errors import OptionError, UserError, unknown
from ssltk.hardware import to_channels_last
from ssltk.recipe.merge import Table, leaves
from ssltk.recipe.reading import Draft, Overrides, parse_overrides
from ssltk.recipe.resolved import Recipe
from ssltk.registry import Registry
from ssltk.runs import RunFolder

CHANGEABLE = ("data", "evaluation", "evaluators", "encoder.layers", "views.size", "train.threads", "plugins", "output")
FOR_TIMM_MODELS: Table = {"knn": {}, "linear": {}, "rankme": {}}


@dataclass
class Model:
    encoders: list[Encoder]
    """In eval mode, on the best device. A run's starting encoder follows its trained one."""
    recipe: Recipe
    context: Context


def open_model(name: str | Path, overrides: Overrides, *, with_start: bool = False) -> Model:
    """A run's own plugin files are never run: a folder that somebody sent is data. Name them again in `plugins`."""
    changes = parse_overrides(overrides)
    for key, _ in leaves(changes):
        if not any(f"{key}.".startswith(f"{known}.") for known in CHANGEABLE):
            raise OptionError(key, f"nothing is trained here, so this is an {unknown('key', key, CHANGEABLE)}")
    registry = Registry(Draft().changed(changes, None).table.get("plugins") or [])
    folder = RunFolder(Path(name))
    is_run = folder.recipe.is_file()
    draft = (_of_run(folder, registry, with_start) if is_run else _of_timm_model(str(name))).changed(changes, None)
    with draft.locating():
        recipe = Recipe(draft, registry)
        hardware.use_cores(recipe.train.threads)
        size, choice = draft.table.get("views", {}).get("size", 0), recipe.encoder
        context = Context(size=size, views={"x1": size} if size else {})
        if is_run:
            exports = [folder.encoder, folder.start][: 1 + with_start]
            encoders = [choice.cls.load(path, context, choice.options) for path in exports]  # type: ignore[attr-defined]
        else:
            encoders = [choice.build(context)]
        size = size or encoders[0].size
        for encoder in encoders:
            to_channels_last(encoder.to(hardware.best_device()).eval())
        return Model(encoders, recipe, replace(context, size=size, layers=measure_layers(encoders[0], size)))


def _of_run(folder: RunFolder, registry: Registry, with_evaluators: bool) -> Draft:
    size, stored = folder.read_results()["run"]["size"], folder.stored()
    table = {key: stored.table[key] for key in ("format", "data", "encoder", "evaluation", "evaluators")}
    hint = f"Give the file that defines it, as plugins={stored.table.get('plugins', ['FILE.py'])[0]}"
    if table["encoder"]["name"] not in registry.names("encoder"):
        raise UserError(f"{folder} has the encoder '{table['encoder']['name']}', which is not installed. {hint}.")
    for key, evaluator in list(table["evaluators"].items()):
        if evaluator["name"] not in registry.names("evaluator"):
            del table["evaluators"][key]
            if with_evaluators:
                console.say("note", f"the run's evaluator '{key}' is not installed, and is left out. {hint}")
    return Draft({**table, "views": {"size": size}}, stored.origins)


def _of_timm_model(name: str) -> Draft:
    if os.path.isfile(os.path.join(name, "config.json")):
        name = f"local-dir:{name}"
    elif os.path.isdir(name) or (":" not in name and (os.sep in name or "/" in name)):
        raise UserError(f"{name} is no run folder. MODEL is a run folder, its encoder/ folder, or a timm model's name.")
    return Draft({"encoder": {"model": name, "pretrained": True}, "evaluators": FOR_TIMM_MODELS})
