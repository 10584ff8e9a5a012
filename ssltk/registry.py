"""Collect components from the built-ins, entry points and local files, and keep each plugin's faults apart."""

import hashlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module, metadata
from pathlib import Path
from types import ModuleType

import pluggy

from ssltk import hookspecs
from ssltk.contracts.encoder import Encoder
from ssltk.contracts.evaluator import Evaluator
from ssltk.contracts.terms import Constraint, Head
from ssltk.contracts.views import Augmentation, ViewGenerator
from ssltk.errors import OptionError, UserError, unknown

KINDS: dict[str, type] = {
    "augmentation": Augmentation,
    "view_generator": ViewGenerator,
    "encoder": Encoder,
    "head": Head,
    "constraint": Constraint,
    "evaluator": Evaluator,
}
HOOKS = {f"ssltk_{kind}s": kind for kind in KINDS}


@dataclass(frozen=True)
class Entry:
    """One component, and the package that offers it."""

    kind: str
    name: str
    cls: type
    package: str
    version: str
    third_party: bool = False
    """Whether it is installed by another distribution than ssltk's."""


class Registry:
    """The components that one run can choose from.

    A faulty installed plugin is noted in `faults` and comes up only when a look-up fails. A local file was asked for by
    name, so its faults are raised at once.
    """

    def __init__(self, files: Iterable[str | Path] = ()) -> None:
        self.entries: list[Entry] = []
        self.faults: list[str] = []
        self.add(import_module("ssltk.builtin"), "ssltk", metadata.version("ssltk"))
        for point in sorted(metadata.entry_points(group="ssltk"), key=lambda point: point.name):
            package, version = (point.dist.name, point.dist.version) if point.dist else (point.name, "")
            known = len(self.entries)
            self._add_installed(point.load, point.module if package == "ssltk" else package, version)
            self.entries[known:] = [replace(entry, third_party=package != "ssltk") for entry in self.entries[known:]]
        for file in dict.fromkeys(map(Path, files)):
            known = len(self.faults)
            self.add(_import_file(file), str(file), "")
            if self.faults[known:]:
                raise OptionError("plugins", " ".join(self.faults[known:]))

    def add(self, plugin: object, package: str, version: str = "") -> None:
        """Register a module or an object that has hook implementations."""
        manager = pluggy.PluginManager("ssltk")
        manager.add_hookspecs(hookspecs)
        fault = partial(self._fault, package)
        try:
            manager.register(plugin)
        except pluggy.PluginValidationError:
            return fault("has a hook that takes arguments; ssltk's hooks take none.")
        marked = {caller.name: caller for caller in manager.get_hookcallers(plugin) or []}
        known = len(self.faults)
        for name in dir(plugin):
            if name.startswith("ssltk_") and callable(getattr(plugin, name)) and name not in marked:
                fault(f"defines {name} without the @ssltk.hookimpl decorator.")
        for name, caller in marked.items():
            if name in HOOKS:
                for classes in caller():
                    self._add_classes(HOOKS[name], classes, package, version)
            else:
                fault(f"implements an {unknown('hook', name, HOOKS)}")
        if not marked and len(self.faults) == known:
            fault(f"has no hook. Decorate one of {', '.join(HOOKS)} with @ssltk.hookimpl.")
        return None

    def names(self, kind: str) -> list[str]:
        return sorted({entry.name for entry in self.entries if entry.kind == kind})

    def find(self, kind: str, name: str) -> type:
        found = [entry for entry in self.entries if (entry.kind, entry.name) == (kind, name)]
        what = kind.replace("_", " ")
        if len({entry.cls for entry in found}) > 1:
            packages = " and ".join(entry.package for entry in found)
            raise UserError(f"the {what} '{name}' is claimed by {packages}. Rename one, or uninstall one.")
        if not found:
            elsewhere = [entry.kind.replace("_", " ") for entry in self.entries if entry.name == name]
            hints = [f"'{name}' is one of the {other}s." for other in elsewhere] + self.faults
            raise UserError("\n".join([unknown(what, name, self.names(kind)), *hints]))
        return found[0].cls

    def _add_installed(self, load: Callable[[], object], package: str, version: str) -> None:
        try:
            self.add(load(), package, version)
        except (Exception, SystemExit) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            self._fault(package, f"failed to load: {type(error).__name__}: {error} ({frame.filename}:{frame.lineno}).")

    def _add_classes(self, kind: str, classes: object, package: str, version: str) -> None:
        if not isinstance(classes, dict):
            self._fault(package, f"returns a {type(classes).__name__} from ssltk_{kind}s; return {{name: class}}.")
            return
        for name, cls in classes.items():
            if isinstance(cls, type) and issubclass(cls, KINDS[kind]):
                self.entries.append(Entry(kind, name, cls, package, version))
            else:
                self._fault(
                    package, f"offers {cls!r} as '{name}', which is no subclass of ssltk.{KINDS[kind].__name__}."
                )

    def _fault(self, package: str, problem: str) -> None:
        self.faults.append(f"The plugin {package} {problem}")


def _import_file(file: Path) -> ModuleType:
    name = f"_ssltk_local_{hashlib.sha1(bytes(file.resolve())).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, file)
    if not file.is_file() or spec is None or spec.loader is None:
        raise OptionError("plugins", f"there is no Python file at {file}.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # From the text, because Python takes its cached bytecode for a file of the same size and second.
    exec(compile(file.read_bytes(), str(file), "exec", dont_inherit=True), vars(module))
    return module
