"""The part of a recipe that using a model needs: how to read the images, and what to compute on."""

from typing import Any, TypeVar

from ssltk.errors import OptionError, under
from ssltk.recipe import settings
from ssltk.recipe.merge import DEFAULT_NAMES, Table, leaves
from ssltk.recipe.migrations import RETIRED
from ssltk.recipe.objects import Given
from ssltk.recipe.options import validate
from ssltk.recipe.reader import MergedRecipe
from ssltk.registry import Registry

Section = TypeVar("Section")


class DataSettings:
    def __init__(self, merged: MergedRecipe, registry: Registry | None = None) -> None:
        self.merged = merged
        for key in RETIRED.keys() & dict(leaves(merged.table)).keys():
            instead = ' To keep labels as they are spelt, set data.spelling="exact".' if key == "data.literal" else ""
            raise OptionError(key, f"this key is gone. Leave it out: a run that had it still resumes.{instead}")
        self.plugins, self.output = merged.table.get("plugins") or [], merged.table.get("output")
        if not isinstance(self.plugins, list) or not all(isinstance(file, str) for file in self.plugins):
            raise OptionError("plugins", 'give a list of files, as in plugins = ["my_idea.py"].')
        if not isinstance(self.output, str | None):
            raise OptionError("output", "give the path of a folder.")
        self.registry = registry or Registry(self.plugins)
        self.data = self.section("data", settings.Data)
        self.train = self.section("train", settings.Train)

    def table_at(self, key: str) -> Table:
        return must_be_table(self.merged.table.get(key) or {}, key)

    def section(self, key: str, cls: type[Section]) -> Section:
        """One of the core's tables, validated."""
        table = {name: x for name, x in self.table_at(key).items() if name != "name" or key not in DEFAULT_NAMES}
        table = {name: x for name, x in table.items() if x is not False or name not in ("train", "val")}
        with under(key):
            return cls(**validate(table, key, cls)[0])


def must_be_table(value: Any, key: str) -> Table:
    if isinstance(value, Given):
        raise OptionError(key, f"give a component's class, not a {type(value.value).__name__}: the run builds it.")
    if not isinstance(value, dict):
        example = f'{key}.name = "{value}"' if isinstance(value, str) else f"{key} = {{option = value}}"
        raise OptionError(key, f"this is a table of options. Write {example}.")
    return value
