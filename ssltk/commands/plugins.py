"""`ssltk plugins`: the components and their options, read from the classes themselves."""

import inspect
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic_core import to_jsonable_python

from ssltk.errors import UserError, unknown
from ssltk.recipe.options import REQUIRED, options_of
from ssltk.registry import KINDS, Entry, Registry

_SIGNS = {"gt": ">", "ge": ">=", "lt": "<", "le": "<="}
_PREFACE = """# Components

`ssltk plugins --markdown` writes this page from the classes' signatures and docstrings. Heads, constraints and
evaluators also take the [options that the core handles](recipes.md#options-of-every-term).
"""


def describe(name: str | None, files: Iterable[Path], markdown: bool) -> str:
    registry = Registry(files)
    entries = sorted(registry.entries, key=lambda entry: entry.name)
    if markdown:
        return reference_page(entries)
    if name is None:
        return "\n".join([*_overview(entries), *_problems(registry)]).strip("\n")
    chosen = [entry for entry in entries if name in (entry.name, entry.package)]
    if not chosen:
        raise UserError("\n".join([unknown("component", name, {entry.name for entry in entries}), *registry.faults]))
    return "\n\n".join(map(_in_full, chosen))


def reference_page(entries: list[Entry]) -> str:
    return "\n".join([_PREFACE, *_page(sorted(entries, key=lambda entry: entry.name))]).rstrip()


def _overview(entries: list[Entry]) -> Iterator[str]:
    for kind in KINDS:
        yield f"\nssltk_{kind}s"
        for entry in (entry for entry in entries if entry.kind == kind):
            options = ", ".join(f"{name}={default}" for name, _, default in _options(entry))
            yield f"  {entry.name:<19} {f'{entry.package} {entry.version}':<23} {options}".rstrip()


def _problems(registry: Registry) -> Iterator[str]:
    problems = list(registry.faults)
    for kind in KINDS:
        for name in registry.names(kind):
            try:
                registry.find(kind, name)
            except UserError as error:
                problems.append(str(error))
    if problems:
        yield from ["\nproblems", *(f"  {problem}" for problem in problems)]


def _in_full(entry: Entry) -> str:
    title = f"{entry.name}: {entry.kind.replace('_', ' ')}, from {entry.package} {entry.version}".rstrip()
    options = [f"  {name:<22} {kind:<28} {default}" for name, kind, default in _options(entry)]
    return "\n".join([title, "", _doc(entry), "", *(options or ["  no options"])])


def _page(entries: list[Entry]) -> Iterator[str]:
    for kind in KINDS:
        yield f"## {kind.replace('_', ' ').capitalize()}s\n"
        for entry in (entry for entry in entries if entry.kind == kind):
            origin = "" if entry.package == "ssltk" else f" From the plugin `{entry.package}`."
            yield f"### `{entry.name}`\n\n{_doc(entry)}{origin}\n"
            if rows := [f"| `{name}` | {kind} | `{default}` |" for name, kind, default in _options(entry)]:
                yield "\n".join(["| option | type | default |", "|---|---|---|", *rows, ""])


def _doc(entry: Entry) -> str:
    return inspect.cleandoc(entry.cls.__doc__ or "It has no docstring.")


def _options(entry: Entry) -> Iterator[tuple[str, str, str]]:
    for option in options_of(entry.cls).values():
        yield option.name, _type_name(option.annotation), _value(option.default)
    for name, usual in (("weight", 1.0), ("ramp", 0.0)):
        if (default := getattr(entry.cls, f"default_{name}", usual)) != usual:
            yield name, "float >= 0", _value(default)


def _value(value: Any) -> str:
    if value is REQUIRED or value is None:
        return "required" if value is REQUIRED else "unset"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_value(item)}" for key, item in value.items()) + "}"
    return json.dumps(to_jsonable_python(value, fallback=str))


def _type_name(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        marks = [mark for note in arguments[1:] for mark in getattr(note, "metadata", [note])]
        limits = [
            f"{sign} {getattr(mark, key)}" for mark in marks for key, sign in _SIGNS.items() if hasattr(mark, key)
        ]
        return f"{_type_name(arguments[0])} {', '.join(limits)}".strip()
    if origin in (Union, UnionType):
        return " or ".join(_type_name(argument) for argument in arguments if argument is not NoneType)
    if origin is Literal:
        return " or ".join(map(_value, arguments))
    if origin in (tuple, list):
        return "[" + ", ".join("..." if item is ... else _type_name(item) for item in arguments) + "]"
    return "table" if dict in (origin, annotation) else getattr(annotation, "__name__", str(annotation))
