"""Read a recipe's files and overrides into one table, and remember where each key came from."""

import numbers
import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ssltk.errors import OptionError, UserError, unknown
from ssltk.recipe.marks import Mark
from ssltk.recipe.merge import Table, leaves, merge, renames
from ssltk.recipe.migrations import migrated
from ssltk.recipe.model_folders import LOCAL, weights_folder
from ssltk.recipe.objects import Given, is_plain
from ssltk.recipe.settings import marks_of

Overrides = Sequence[str] | Mapping[str, Any]

_PACKAGE = Path(__file__).parent.parent
SHIPPED = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"
MAX_RECIPE_BYTES = 1 << 20


class _WrittenWhole(dict[str, Any]):
    """A table that an override gives in one piece."""


@dataclass(frozen=True)
class MergedRecipe:
    """A merged recipe that has not been validated."""

    table: Table = field(default_factory=dict)
    origins: dict[str, Path | None] = field(default_factory=dict)
    """The file that last set each key, or None for the command line."""
    changes_default_augmentations: bool = False
    """Whether `views.augmentations` is to be merged over the view generator's own table, and is no whole list."""

    def changed(self, changes: Table, origin: Path | None) -> "MergedRecipe":
        keys = {key: origin for key, _ in leaves(changes)}
        origins = {key: file for key, file in self.origins.items() if key not in keys} | keys
        if isinstance(changes.get("plugins"), str):
            changes = changes | {"plugins": [changes["plugins"]]}
        table = merge(self.table, _anchor_paths(changes, origin), ())
        return MergedRecipe(table, origins, self._changes_default_augmentations(changes.get("views"), origin))

    def _changes_default_augmentations(self, views: Any, origin: Path | None) -> bool:
        """They are listed whole only by the file that chooses the views, or by an override of the table itself."""
        inherited = self.table.get("views", {})
        if not isinstance(views, dict) or not isinstance(inherited, dict):
            return self.changes_default_augmentations
        renamed = renames(inherited, views, ("views",))
        if "augmentations" in inherited and not renamed:
            return self.changes_default_augmentations
        listed = views.get("augmentations")
        if not isinstance(listed, dict) or not listed:
            return False
        whole = isinstance(listed, _WrittenWhole) or (origin is not None and (not self.table or "name" in views))
        return not whole or any(table is False for table in listed.values())

    def folder_of(self, key: str) -> Path:
        """What a path at this key is relative to."""
        origin = self.origins.get(key)
        return origin.parent if origin else Path.cwd()

    @contextmanager
    def locating(self) -> Iterator[None]:
        """Put the file's name in front of any mistake in one of its keys."""
        try:
            yield
        except OptionError as error:
            for key, origin in reversed(self.origins.items()):
                if f"{key}.".startswith(f"{error.key}.") or error.key.startswith(f"{key}."):
                    raise UserError(f"{shown(origin) if origin else 'command line'}: {error}") from None
            raise


def find_recipe(name: str | Path, beside: Path | None = None) -> Path:
    """A path, relative to the file `beside` or to the working directory; failing that, a shipped recipe's name."""
    text = str(name).replace("\\", "/")
    local = (beside.parent if beside else Path()) / Path(text).expanduser()
    shipped_name = text.removeprefix("recipes/").removesuffix(".toml")
    for candidate in (local, Path(f"{local}.toml"), local / "recipe.toml", SHIPPED / f"{shipped_name}.toml"):
        if candidate.is_file() and candidate.resolve() != beside:
            return candidate.resolve()
    names = sorted(file.relative_to(SHIPPED).with_suffix("").as_posix() for file in SHIPPED.rglob("*.toml"))
    prefix = f"{shown(beside)}: extends: " if beside else ""
    raise UserError(f"{prefix}there is no file {local}, and it is an {unknown('shipped recipe', shipped_name, names)}")


def read_recipe(file: Path, descendants: tuple[Path, ...] = ()) -> MergedRecipe:
    if file in descendants:
        raise UserError(f"recipes extend each other in a circle: {' -> '.join(map(shown, (*descendants, file)))}.")
    table = parse_file(file)
    parent = table.pop("extends", None)
    if not isinstance(parent, str | None):
        raise UserError(f'{shown(file)}: extends: give one recipe, as in extends = "byol.toml".')
    inherited = MergedRecipe() if parent is None else read_recipe(find_recipe(parent, file), (*descendants, file))
    inherited.table.pop("output", None)
    merged = inherited.changed(table, file)
    return replace(merged, table=migrated(merged.table))


def parse_overrides(overrides: Overrides) -> Table:
    """All overrides as one table, so that their order does not matter to the merge."""
    if isinstance(overrides, str):
        overrides = [overrides]
    pairs = overrides.items() if isinstance(overrides, Mapping) else map(_parse_override, overrides)
    table: Table = {}
    for key, value in pairs:
        _set(table, _split_key(key), _plain(value, key))
        if key == "views.augmentations" and isinstance(value, Mapping):
            table["views"]["augmentations"] = _WrittenWhole(table["views"]["augmentations"])
    return table


def is_path_key(key: str) -> bool:
    """Whether a dotted key is one of the core's that name images, plugin files or the output."""
    return Mark.PATH in marks_of(key)


def shown(path: Path) -> str:
    """A path as short as the working directory allows."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def parse_file(file: Path) -> Table:
    if file.stat().st_size > MAX_RECIPE_BYTES:
        raise UserError(f"{shown(file)} is over 1 MiB, which is too large for a recipe.")
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{shown(file)} is not UTF-8 text. Save it again as UTF-8.") from None
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        hint = " Write a Windows path with forward slashes, or in 'single quotes'." if "\\" in text else ""
        raise UserError(f"{shown(file)} is not valid TOML: {error}.{hint}") from None


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals or not key:
        example = f"data.train={override}" if os.path.exists(override) else "train.steps=100"
        raise UserError(f"'{override}' is no override. Write key=value, as in {example}.")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError as error:
        if re.match(r"\{.*=|\[.*\]$", text):
            raise UserError(f"command line: {key}: {text} is not valid TOML ({error}). Quote its strings.") from None
        return key, text
    is_name = is_path_key(key) and not isinstance(value, str | bool | list | dict)
    return key, text if is_name else value


def _split_key(key: str) -> list[str]:
    return [quoted or bare for quoted, bare in re.findall(r'"([^"]*)"|([^."]+)', key)] or [key]


def _set(table: Table, keys: list[str], value: Any) -> None:
    key, *rest = keys
    if rest or isinstance(value, dict):
        if not isinstance(table.get(key), dict):
            table[key] = {}
        for inner_keys, inner in [(rest, value)] if rest else [([name], item) for name, item in value.items()]:
            _set(table[key], inner_keys, inner)
    else:
        table[key] = value


def _plain(value: Any, key: str) -> Any:
    """Python's values as TOML would give them. Other objects are kept whole."""
    if isinstance(value, Given):
        return value
    if isinstance(value, type):
        return Given(value) if key.endswith(".name") else {"name": Given(value)}
    if is_path_key(key) and not is_plain(value):
        return Given(value)
    if isinstance(value, Mapping):
        return {name: _plain(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, key) for item in value]
    if isinstance(value, numbers.Number) and hasattr(value, "item"):  # NumPy's.
        return value.item()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value if is_plain(value) else Given(value)


def _anchor_paths(value: Any, origin: Path | None, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _anchor_paths(item, origin, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, list):
        return [_anchor_paths(item, origin, key) for item in value]
    if isinstance(value, str) and Mark.MODEL in marks_of(key):
        if value.startswith(LOCAL):
            return LOCAL + _anchor(value.removeprefix(LOCAL), origin, key)
        if weights_folder(value, origin.parent if origin else Path.cwd()):
            return _anchor(value, origin, key)
    if isinstance(value, str) and is_path_key(key) and not re.match(r"sample:|pipe:|[\w+:]+://", value):
        return _anchor(value, origin, key)
    return value


def _anchor(text: str, origin: Path | None, key: str) -> str:
    where = f"{shown(origin) if origin else 'command line'}: {key}"
    if not text:
        raise UserError(f"{where}: the path is empty.")
    if re.search(r"[\x00-\x1f]", text):
        raise UserError(
            f"{where}: TOML read a backslash in {text!r} as an escape. Write the path with forward slashes."
        )
    folder = origin.parent if origin else Path.cwd()
    if not os.path.exists(folder / text):
        text = text.replace("\\", "/")
    return os.path.normpath(folder / os.path.expanduser(text))
