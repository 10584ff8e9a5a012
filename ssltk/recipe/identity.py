"""What made a run besides its settings: its plugins' code, and the files and objects that it names, by content."""

import dis
import hashlib
import inspect
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ssltk.contracts.encoder import WEIGHTS
from ssltk.recipe.differences import bears_on_training
from ssltk.recipe.merge import leaves
from ssltk.recipe.model_folders import LOCAL, weights_folder
from ssltk.recipe.objects import Given
from ssltk.recipe.reader import is_path_key
from ssltk.recipe.resolved import Recipe


@dataclass(frozen=True)
class Code:
    name: str
    text: bytes
    trains: bool
    """False if it only has evaluators."""

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.text).hexdigest()


def plugin_code(recipe: Recipe) -> list[Code]:
    """The local plugin files, the modules of other packages' components in use, and the classes given as objects."""
    named = {word for key, value in leaves(recipe.table()) for word in (*key.split("."), str(value))}
    kinds: dict[Path, set[str]] = {Path(file): set() for file in recipe.plugins}
    for entry in recipe.registry.entries:
        if Path(entry.package) in kinds:
            kinds[Path(entry.package)].add(entry.kind)
        elif entry.third_party and entry.name in named:
            for file in _files_beside(entry.cls):
                kinds.setdefault(file, set()).add(entry.kind)
    code = [(file.name, file.read_bytes(), used != {"evaluator"}) for file, used in kinds.items()]
    for key, value in leaves(recipe.merged.table):
        if isinstance(value, Given) and isinstance(value.value, type):
            code.append((f"{value.value.__name__}.txt", _text_of(value.value).encode(), bears_on_training(key)))
    found: dict[str, Code] = {}
    for name, text, trains in code:
        unique = f"{len(found)}-{name}" if name in found else name
        found[unique] = Code(unique, text, trains)
    return list(found.values())


def input_digests(recipe: Recipe) -> dict[str, str]:
    """By recipe key, of each option that names weights, another file or a module. Images are not among them."""
    values = dict(leaves(recipe.table()))
    values |= {key: value.value for key, value in leaves(recipe.merged.table) if isinstance(value, Given)}
    digests = {key: _digest(value) for key, value in values.items() if not is_path_key(key)}
    return {key: digest for key, digest in digests.items() if digest}


def _digest(value: Any) -> str | None:
    if isinstance(value, nn.Module):
        digest = hashlib.sha256(_without_addresses(repr(value)).encode())
        for tensor in (*value.parameters(), *value.buffers()):
            digest.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()
    if not isinstance(value, str) or not os.path.isabs(value.removeprefix(LOCAL)):
        return None
    file = folder / WEIGHTS if (folder := weights_folder(value)) else value
    if not os.path.isfile(file):
        return None
    with open(file, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _files_beside(cls: type) -> list[Path]:
    """The module that defines a class and, in a package, its siblings."""
    file = Path(inspect.getfile(cls))
    return sorted(file.parent.glob("*.py")) if (file.parent / "__init__.py").exists() else [file]


def _text_of(cls: type) -> str:
    """Member by member, because `inspect` cannot find the text of a class that a notebook defined."""
    own = [
        parent for parent in cls.__mro__ if parent.__module__.partition(".")[0] not in ("ssltk", "torch", "builtins")
    ]
    return "\n".join(line for parent in own for line in (f"class {parent.__name__}:", *_members(parent)))


def _members(cls: type) -> Iterator[str]:
    for name, member in vars(cls).items():
        function = getattr(member, "__func__", None) or getattr(member, "fget", member)
        if inspect.isfunction(function):
            try:
                yield inspect.getsource(function)
            except OSError:
                yield from (f"    {x.opname} {_without_addresses(x.argrepr)}" for x in dis.get_instructions(function))
        elif not name.startswith("__"):
            yield f"    {name} = {_without_addresses(repr(member))}"


def _without_addresses(text: str) -> str:
    return re.sub(r" at 0x[^>]*>", ">", text)
