"""A validated recipe: each component's class with its options, and the core's settings."""

import inspect
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic_core import to_jsonable_python
from torch import nn

from ssltk.contracts.context import Context
from ssltk.errors import OptionError, UserError, under, unknown
from ssltk.recipe import settings
from ssltk.recipe.data_settings import DataSettings, must_be_table
from ssltk.recipe.merge import DEFAULT_NAMES, Table, leaves, merge
from ssltk.recipe.migrations import FORMAT
from ssltk.recipe.objects import PREFIX, Given, is_plain, name_of
from ssltk.recipe.options import options_of, validate
from ssltk.recipe.reader import MergedRecipe
from ssltk.registry import KINDS, Registry

SCHEDULES = ("cosine", "constant", "plateau")
DEFAULT_EVALUATORS: Table = {"knn": {}, "rankme": {}}
SECTIONS = ("format", "plugins", "output", "data", *DEFAULT_NAMES, "constraints", "evaluators", "evaluation", "train")
Common = TypeVar("Common")


@dataclass(frozen=True)
class Choice(Generic[Common]):
    """A component that a recipe chose, at its dotted `key`."""

    key: str
    name: str
    cls: type
    options: dict[str, Any]
    common: Common
    """The options that the core handles for every component of this kind."""

    def build(self, context: Context, **chosen: Any) -> Any:
        """`chosen` are options that the run has settled itself."""
        with under(self.key):
            try:
                inspect.signature(self.cls).bind(context, **self.options)
            except TypeError:
                shape = "__init__(self, context, *, option: type = default)"
                raise UserError(f"{self.cls.__module__}.{self.cls.__name__} must be written as {shape}.") from None
            return self.cls(context, **self.options | chosen)

    def table(self) -> Table:
        return {"name": self.name, **vars(self.common), **self.options}


class ScoringRecipe(DataSettings):
    """The part of a recipe that scoring an encoder needs."""

    def __init__(self, merged: MergedRecipe, registry: Registry | None = None) -> None:
        super().__init__(merged, registry)
        self.evaluation = self.section("evaluation", settings.Evaluation)
        evaluators = self.table_at("evaluators") if "evaluators" in merged.table else DEFAULT_EVALUATORS
        self.evaluators = self._collection("evaluator", "evaluators", evaluators, settings.Readout)

    def models(self) -> list[object]:
        """Every value that could name a model which has a part in the scores."""
        return list(self.evaluation.baselines)

    def _collection(self, kind: str, key: str, tables: Table, common: type[Common]) -> dict[str, Choice[Common]]:
        for label, table in tables.items():
            if table is False:  # It removed nothing, so it may be a misspelling.
                with under(f"{key}.{label}"):
                    self.registry.find(kind, label)
        wanted = {label: table for label, table in tables.items() if table is not False}
        return {label: self._choose(kind, f"{key}.{label}", table, common) for label, table in wanted.items()}

    def _choose(self, kind: str, key: str, table: Any, common: Any) -> Choice[Any]:
        table = dict(must_be_table(table, key))
        with under(f"{key}.name" if "name" in table else key):
            name, cls = self._find(kind, table.pop("name", DEFAULT_NAMES.get(key, key.rpartition(".")[2])))
        if taken := [option for option in options_of(cls) if option == "name" or option in options_of(common)]:
            problem = f"{cls.__module__}.{cls.__name__} has an option '{taken[0]}', which ssltk keeps for every {kind}."
            raise OptionError(key, f"{problem} Rename the argument.")
        if common is settings.Weighting:
            table = {"weight": cls.default_weight, "ramp": cls.default_ramp, **table}
        options, shared = validate(table, key, cls, common)
        for option, value in options.items():
            if isinstance(value, Path):
                options[option] = self.merged.folder_of(f"{key}.{option}") / value.expanduser()
        with under(key):
            return Choice(key, name, cls, options, common(**shared))

    def _find(self, kind: str, name: Any) -> tuple[str, Any]:
        if str(name).startswith(PREFIX):
            raise UserError(f"'{name}' was given as a class in Python. Give it again, in the overrides.")
        if not isinstance(name, Given):
            return str(name), self.registry.find(kind, str(name))
        if not (isinstance(name.value, type) and issubclass(name.value, KINDS[kind])):
            raise UserError(f"give a name, or a subclass of ssltk.{KINDS[kind].__name__}.")
        return name_of(name.value), name.value


class Recipe(ScoringRecipe):
    def __init__(self, merged: MergedRecipe, registry: Registry | None = None) -> None:
        for key in merged.table:
            if key not in SECTIONS:
                raise OptionError(key, unknown("key", key, SECTIONS[1:]) + _home_of(key))
        if merged.table.get("format", FORMAT) != FORMAT:
            raise OptionError("format", f"this ssltk reads recipes of formats 1 to {FORMAT}. Upgrade ssltk.")
        super().__init__(merged, registry)
        self.optimizer_name = self._name("optimizer", _optimizer_names(self.table_at("optimizer")))
        self.optimizer = self.section("optimizer", settings.Optimizer)
        self.schedule_name = self._name("schedule", list(SCHEDULES))
        self.schedule = self.section("schedule", settings.Schedule)
        self.chooses_size = self.table_at("views").get("size") == "auto"
        views = {key: value for key, value in self.table_at("views").items() if (key, value) != ("size", "auto")}
        self.views = self._choose("view_generator", "views", views, settings.Nothing)
        self.encoder = self._choose("encoder", "encoder", self.table_at("encoder"), settings.Nothing)
        self.head = self._choose("head", "head", self.table_at("head"), settings.Weighting)
        self.constraints = self._collection(
            "constraint", "constraints", self.table_at("constraints"), settings.Weighting
        )
        if isinstance(shared := self.views.options.get("augmentations"), dict):
            self.views.options["augmentations"] = self._augmentations(shared)

    def _augmentations(self, tables: Table) -> Table:
        """With every option filled in, and without those that are switched off."""
        default = options_of(self.views.cls)["augmentations"].default
        if self.merged.changes_default_augmentations and isinstance(default, dict):
            tables = merge(default, tables, ("augmentations",))
        had_options = {key.split(".")[2] for key in self.merged.origins if re.match(r"views\.augmentations\..+\.", key)}
        tables = {label: table for label, table in tables.items() if table is not False or label not in had_options}
        chosen = self._collection("augmentation", "views.augmentations", tables, settings.Nothing)
        return {
            label: _as_toml(choice.table()) | {"name": tables[label].get("name", choice.name)}
            for label, choice in chosen.items()
        }

    def models(self) -> list[object]:
        return [*super().models(), *self.sources_of_weights()]

    def sources_of_weights(self) -> list[object]:
        return [*self.starts(), *self.teachers()]

    def starts(self) -> list[object]:
        """Every option that could name the model that the run starts from."""
        options = self.encoder.options
        return [] if options.get("pretrained") is False else [value for _, value in leaves(options)]

    def teachers(self) -> list[object]:
        """Every option that could name a model that teaches it."""
        return [value for term in (self.head, *self.constraints.values()) for _, value in leaves(term.options)]

    def build_augmentation(self, label: str, table: Table, context: Context) -> Any:
        """Build one entry of a view generator's table of augmentations."""
        try:
            return self._choose("augmentation", label, table, settings.Nothing).build(context)
        except OptionError as error:
            raise UserError(f"augmentations.{error}") from None

    def table_of(self, other: MergedRecipe) -> Table:
        """The table of another recipe, which may name the same components."""
        return Recipe(other, self.registry).table()

    def table(self) -> Table:
        """Every key with its value, defaults too: the text of recipe.toml."""
        return _as_toml(
            {
                "format": FORMAT,
                "plugins": self.plugins or None,
                "data": _with_sources_named(vars(self.data)),
                "views": self.views.table() | ({"size": "auto"} if self.chooses_size else {}),
                "encoder": self.encoder.table(),
                "head": self.head.table(),
                "constraints": {key: choice.table() for key, choice in self.constraints.items()},
                "evaluators": {key: choice.table() for key, choice in self.evaluators.items()},
                "evaluation": _with_sources_named(vars(self.evaluation)),
                "optimizer": {"name": self.optimizer_name, **vars(self.optimizer)},
                "schedule": {"name": self.schedule_name, **vars(self.schedule)},
                "train": vars(self.train),
            }
        )

    def _name(self, key: str, known: list[str]) -> str:
        name = str(self.table_at(key).get("name", DEFAULT_NAMES[key]))
        if name not in known:
            raise OptionError(f"{key}.name", unknown(key, name, known))
        return name


def _optimizer_names(table: Table) -> list[str]:
    if "name" not in table:
        return [DEFAULT_NAMES["optimizer"]]
    import timm.optim  # It imports torch's compiler, which a command that trains nothing never needs.

    return list(map(str, timm.optim.list_optimizers()))


def _home_of(key: str) -> str:
    homes = {"train": settings.Train, "optimizer": settings.Optimizer, "data": settings.Data}
    return "".join(f" Or did you mean '{home}.{key}'?" for home, cls in homes.items() if key in options_of(cls))


def _as_toml(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_toml(item) for key, item in value.items() if item is not None}
    if isinstance(value, Given):
        return name_of(value.value)
    if isinstance(value, nn.Module):  # Some can be iterated, and would be taken for lists.
        return name_of(value)
    return value if isinstance(value, str) else to_jsonable_python(value, fallback=name_of)


def _with_sources_named(table: Table) -> Table:
    """A source that is an object may be a tuple or a dict of arrays, which must not be written out."""
    return table | {key: name_of(table[key]) for key in ("train", "val") if not is_plain(table[key])}
