"""A class's keyword-only, annotated arguments are its recipe options. List them, and validate a table against them."""

import dataclasses
import inspect
import json
import re
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from ssltk.errors import OptionError, unknown
from ssltk.recipe.objects import Given, is_plain

Share = Annotated[float, Field(ge=0, le=1)]
REQUIRED = inspect.Parameter.empty


@dataclass(frozen=True)
class Option:
    name: str
    annotation: Any
    default: Any

    def validate(self, value: Any, key: str) -> Any:
        if isinstance(value, Given):
            if _takes_objects(self.annotation):
                return value.value
            raise OptionError(key, f"a Python {type(value.value).__name__} is not valid here.")
        if isinstance(value, dict) and not is_plain(value):
            return value  # A table of components, one of them a class. Each is validated as it is built.
        # Strict JSON mode takes a list for a tuple and 1 for 1.0, but not "1" or true for a number.
        adapter = TypeAdapter(list[self.annotation], config=ConfigDict(strict=True, allow_inf_nan=False))  # type: ignore[name-defined]
        try:
            return adapter.validate_json(json.dumps([value], default=str))[0]
        except ValidationError as error:
            problems = dict.fromkeys(re.sub("^(Input|Value error,) ", "", item["msg"]) for item in error.errors())
            raise OptionError(
                key, f"{json.dumps(value, default=str)} is not valid: {', or '.join(problems)}."
            ) from None


@cache
def options_of(cls: type) -> dict[str, Option]:
    """A constructor that takes **options also has its parent's."""
    factories = {item.name: item.default_factory for item in dataclasses.fields(cls)} if _is_table(cls) else {}
    options: dict[str, Option] = {}
    for owner in (owner for owner in cls.__mro__[:-1] if "__init__" in vars(owner)):
        constructor = vars(owner)["__init__"]
        parameters = inspect.signature(constructor).parameters.values()
        named = [item for item in parameters if item.kind is item.KEYWORD_ONLY]
        written = {item.name: item.annotation for item in named if item.annotation is not item.empty}
        hints = get_type_hints(SimpleNamespace(__annotations__=written), constructor.__globals__, include_extras=True)
        for item in named:
            factory = factories.get(item.name)
            default = factory() if callable(factory) else item.default
            options.setdefault(item.name, Option(item.name, hints.get(item.name, Any), default))
        if not any(item.kind is item.VAR_KEYWORD for item in parameters):
            break
    return options


def validate(table: dict[str, Any], key: str, *classes: type) -> list[dict[str, Any]]:
    """Share a table out among the classes' options, and fill in their defaults."""
    known = [name for cls in classes for name in options_of(cls)]
    for name in table:
        if name not in known:
            raise OptionError(f"{key}.{name}", unknown("option", name, known) + ("" if known else " It takes none."))
    return [{name: _value(option, table, key) for name, option in options_of(cls).items()} for cls in classes]


def _value(option: Option, table: dict[str, Any], key: str) -> Any:
    if option.name in table:
        return option.validate(table[option.name], f"{key}.{option.name}")
    if option.default is REQUIRED:
        raise OptionError(key, f"the option '{option.name}' is required.")
    return option.default


def _takes_objects(annotation: Any) -> bool:
    """An object may stand for a name."""
    if get_origin(annotation) is Annotated:
        return _takes_objects(annotation.__origin__)
    return annotation in (str, Any) or str in get_args(annotation)


def _is_table(cls: type) -> bool:
    return dataclasses.is_dataclass(cls)
