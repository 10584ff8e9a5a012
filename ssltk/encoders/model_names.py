"""Find what a model's name stands for. A folder's or a repository's config.json says which library it is for."""

import json
import os
import re
from pathlib import Path
from typing import Any

from timm.models import _hub, is_model
from torch import nn

from ssltk.encoders.modules import ModuleSource
from ssltk.encoders.timm_models import HUB, ModelSource, find_stock_model, find_timm_model, unreachable
from ssltk.encoders.transformers_models import TransformersSource, find_transformers_model, source_of_module
from ssltk.errors import UserError
from ssltk.recipe.model_folders import LOCAL, weights_folder
from ssltk.runs import RunFolder

Source = ModelSource | TransformersSource | ModuleSource


def source_of(model: str | os.PathLike[str] | nn.Module | Source) -> Source:
    if isinstance(model, Source):
        return model
    if isinstance(model, nn.Module):
        return find_stock_model(model) or source_of_module(model) or ModuleSource(model)
    return find_model(model)


def find_model(name: str | os.PathLike[str]) -> ModelSource | TransformersSource:
    """From timm's name for a model, a repository of the Hub, or the folder of a run, an export or a download."""
    name = os.fspath(name)
    if folder := export_folder(name):
        if not (folder / "config.json").is_file():
            raise UserError(f"{folder} holds no timm or transformers model: it has no config.json.")
        name, config = f"{LOCAL}{folder}", _read(folder / "config.json")
    elif ":" not in name and not _is_repository(name):
        return find_timm_model(name)
    elif ":" not in name or name.replace("_", "-").startswith(HUB):
        name, config = HUB + name.rpartition(":")[2], _downloaded_config(name)
    else:
        raise UserError(f"{name} is no model's name. Give timm's name for it, OWNER/NAME on the Hub, or a folder.")
    if "architecture" in config:
        return find_timm_model(name)
    if "model_type" in config:
        return find_transformers_model(name, config)
    raise UserError(f"{name} is in neither timm's format nor transformers'. Pass it from Python, as an nn.Module.")


def export_folder(name: str) -> Path | None:
    """The folder with the weights, if `name` is a folder. timm's names come before folders that hold no model."""
    path = Path(os.path.expanduser(name.removeprefix(LOCAL)))
    if folder := weights_folder(name):
        if folder != path:
            RunFolder(path).read_results()  # Refuses a run that has not finished.
        return folder
    is_path = path.is_absolute() or (":" not in name and len(path.parts) > 1 and not _is_repository(name))
    if name.startswith(LOCAL) or is_path or (os.path.isdir(path) and not is_model(name)):
        raise UserError(
            f"{path} is no run folder. Give a run folder, its encoder/ folder, a timm model's name or {HUB}OWNER/NAME."
        )
    return None


def _is_repository(name: str) -> bool:
    """A slip in a path, such as runs/mien, must not fetch a stranger's model."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.@-]*", name)) and not os.path.exists(name.partition("/")[0])


def _downloaded_config(name: str) -> dict[str, Any]:
    repository = name.rpartition(":")[2]
    try:
        file = _hub.download_from_hf(repository, "config.json")
    except Exception as error:  # The Hub's client has its own family of errors.
        nor_here = "" if ":" in name else f"{name} is no run folder, and "
        raise UserError(nor_here + unreachable(name, repository, error)) from None
    return _read(Path(file))


def _read(file: Path) -> dict[str, Any]:
    try:
        config = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"cannot load {file} ({type(error).__name__}: {error}).") from None
    return config if isinstance(config, dict) else {}
