"""The configurations and splits that a Hugging Face data set declares at the top of its README.md."""

import posixpath
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from fsspec.utils import glob_translate

from ssltk import console, urls
from ssltk.data.sources import remote
from ssltk.data.sources.parts import Options
from ssltk.data.sources.retries import Absent
from ssltk.errors import UserError

BySplit = dict[str, list[str]]
"""Files by the name of their split, which is blank if the card gives none."""


def configuration(folder: str, paths: Collection[str], options: Options) -> tuple[BySplit, Options]:
    """The one that is named after "#", or else the default. The options come back without that name."""
    name = urls.cleaned(folder)
    try:
        declared = {str(x.get("config_name", "default")): x for x in _configurations(folder)}
        found = {key: files for key, config in declared.items() if (files := _files_of(config, paths))}
    except UserError:
        raise
    except Exception as error:  # Any YAML may stand there.
        raise UserError(f"the configs at the top of {name}/README.md cannot be read ({error!r}).") from None
    named = [x for x in options.named_splits if x in found]
    options = replace(options, named_splits=tuple(x for x in options.named_splits if x not in named[:1]))
    chosen = named or [x for x in found if x == "default" or declared[x].get("default") or len(found) == 1]
    if found and not chosen:
        some = ", ".join(list(found)[:12])
        raise UserError(f"{name} has the configurations {some}. Name one, as in '{name}#{next(iter(found))}'.")
    return (found[chosen[0]] if found else {}), options


def _configurations(folder: str) -> list[dict[str, Any]]:
    try:
        with remote.open_bytes(f"{folder}/README.md") as file:
            text = file.read().decode("utf-8-sig", errors="replace")
    except Absent:
        return []
    if "\nconfigs:" not in text:
        return []
    from huggingface_hub import DatasetCard

    with console.quiet("huggingface_hub"):
        return list(DatasetCard(text, ignore_metadata_errors=True).data.get("configs") or [])


def _files_of(config: dict[str, Any], paths: Collection[str]) -> BySplit:
    entries, found = config.get("data_files") or "**", BySplit()
    for entry in entries if isinstance(entries, list) else [entries]:
        split, patterns = (str(entry["split"]), entry["path"]) if isinstance(entry, dict) else ("", entry)
        for pattern in patterns if isinstance(patterns, list) else [patterns]:
            pattern = posixpath.normpath(posixpath.join(config.get("data_dir") or "", pattern))
            if files := list(filter(re.compile(glob_translate(pattern)).match, paths)):
                found.setdefault(split, []).extend(files)
    return found
