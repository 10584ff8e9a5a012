"""What a label means, however it is spelled and whichever kind of source it comes from."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal

from ssltk.data.records import Counts, clean_name
from ssltk.errors import UserError

# "None", "na" and "Na" are not here: they are a severity, a syllable and an element.
_MISSING = re.compile(r"NA|<NA>|\\N|#(?:DIV/0!|VALUE!|REF!|NUM!|NAME\?)|(?i:#?n/a|nan|null|unlabell?ed)")
# CVAT and Datumaro write no_label, FiftyOne _unlabeled, and Roboflow Unlabeled.
_UNLABELLED = re.compile(r"(?i:_?(un|not?[ _-]?)(labels?|labell?ed|annotated)([ _-]?(images|data))?)")
# Three zeros are left alone, since "1,000" and "1.000" may each be a thousand.
_WHOLE = re.compile(r"([+-]?[0-9]{1,18})(?:[.,](?:0{1,2}|0{4,}))?")
# The exponent's sign is required, since 2E10 is a well of a plate.
_SCIENTIFIC = re.compile(r"-?[0-9](?:\.[0-9]{1,30})?[eE]\+0?[0-9]")
_THOUSANDS = re.compile(r"\d{1,3}(?:[,.\s]\d{3})+")
_AS_ASCII = {0x2212: "-", 0xFF0D: "-"} | {0xFF10 + digit: str(digit) for digit in range(10)}
_NUMBER = re.compile(r"[+-]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][+-]?[0-9]+)?")
_ENOUGH_LABELS = 1000
_FEWEST_MEASUREMENTS, _MOST_GRADES = 5, 50


@lru_cache(maxsize=1 << 16)
def normalised(name: str) -> str | None:
    """`007`, `7.0` and `7` are one label, and `NA` is none."""
    if _MISSING.fullmatch(name):
        return None
    if whole := _WHOLE.fullmatch(name.translate(_AS_ASCII)):
        return str(int(whole[1]))
    if _SCIENTIFIC.fullmatch(name) and float(name).is_integer():
        return str(int(float(name)))
    return name.lower() if name.lower() in ("true", "false") else name


def is_number(cell: object) -> bool:
    return bool(_NUMBER.fullmatch(str(cell).strip().translate(_AS_ASCII)))


def number_in(cell: object, where: str) -> float | None:
    """With a decimal point or a decimal comma. A missing one is None."""
    text = (clean_name(cell) or "NA").translate(_AS_ASCII)
    if _MISSING.fullmatch(text):
        return None
    if re.fullmatch(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}", text):
        raise UserError(f"{where}: the value {text} may be thousands or a fraction. Write values without commas.")
    if not is_number(text) or not math.isfinite(value := float(text.replace(",", "."))):
        raise UserError(f"{where}: the value '{text[:40]}' is no number. Correct it, or leave it blank.")
    return value


def are_measurements(stored: Iterable[Counter[str]]) -> bool:
    """Whether the labels are numbers that are fractional, and too many to be grades such as 0.5 and 1.5."""
    seen = Counter[str]()
    for counts in stored:
        seen.update({name: count for name, count in counts.items() if normalised(name)})
        if seen.total() >= _ENOUGH_LABELS:
            break
    if len(seen) < _FEWEST_MEASUREMENTS or len(seen) <= min(seen.total() / 2, _MOST_GRADES):
        return False
    fractional = [name for name in seen if is_number(name) and not _WHOLE.fullmatch(normalised(name) or "")]
    return 10 * sum(map(is_number, seen)) >= 9 * len(seen) and 3 * len(fractional) > len(seen)


def means_unlabelled(folder: str) -> bool:
    return bool(_UNLABELLED.fullmatch(folder))


@dataclass(frozen=True)
class Naming:
    """Turns the labels that a source's parts store into its classes.

    A folder's name is exact. Spreadsheets rewrite cells, so one is `normalised` unless it names a folder's class.
    """

    spelling: Literal["auto", "exact", "cells"] = "exact"
    minus_one: Literal["auto", "unlabelled", "class"] = "class"
    stored_labels: Callable[[], Iterable[Counter[str]]] = tuple
    """The whole source's labels, a few at a time. They are read only if a -1 turns up."""
    folders: frozenset[str] = frozenset()
    """The exact names in the source, and in any that it is used with."""
    measurements: bool = False
    """Whether the cells that are stored as labels are values."""

    def label(self, stored: str, exact: bool = False) -> str | None:
        if self.measurements and not exact:
            return None
        name = self.name(stored, exact)
        return None if name == "-1" and not self._minus_one_is_class else name

    def name(self, stored: str, exact: bool = False) -> str | None:
        """Of a class or a domain."""
        if self.spelling != "auto":
            return stored if self.spelling == "exact" else normalised(stored)
        if exact or stored in self.folders:
            is_none = means_unlabelled(stored) and not (self._is_about_labels and stored.lower().startswith("no"))
            return None if is_none else stored
        name = normalised(stored)
        return self._folder_by_meaning.get(name, name)

    def notes(self, cells: Counts, exact: Counts) -> list[str]:
        """What was made of the stored names, wherever someone could have meant otherwise."""
        if self.measurements:
            return ['the labels are measurements, and are read as values (data.spelling = "exact" keeps classes)']
        notes = []
        for kind, sets in (("label", (cells.classes, exact.classes)), ("domain", (cells.domains, exact.domains))):
            missing = {
                x
                for names, is_exact in zip(sets, (False, True), strict=True)
                for x in names
                if not self.name(x, is_exact)
            }
            if missing:
                notes.append(f"{', '.join(sorted(missing))} means no {kind}")
        names = {x: self.name(x) for x in cells.classes} | {x: self.name(x, exact=True) for x in exact.classes}
        if "-1" in names.values():
            notes.append(f"-1 {'is a class' if self._minus_one_is_class else 'means no label'} (data.minus_one)")
        named = set(filter(None, names.values()))
        words = sorted(name for name in named if not name.removeprefix("-").isdecimal())
        if 0 < len(words) <= 3 and 2 * len(words) < len(named):
            notes.append(f"classes that are no whole numbers, as the others are: {', '.join(words)}")
        spellings: dict[str, str] = {}
        for stored, name in sorted(names.items()):
            if name and self.label(name, exact=True) and spellings.setdefault(name, stored) != stored:
                return [*notes, f"spellings such as {spellings[name]} and {stored} are one class"]
        return notes

    @cached_property
    def _minus_one_is_class(self) -> bool:
        if self.minus_one != "auto":
            return self.minus_one == "class"
        return self.spelling == "exact" or _meaning_of_minus_one(self.stored_labels()) == "class"

    @cached_property
    def _is_about_labels(self) -> bool:
        """Beside `label` or `crooked_label`, as on a line that fills bottles, `no_label` is a class."""
        return any(re.search(r"(?i)labels?(?![a-z])", x) and not means_unlabelled(x) for x in self.folders)

    @cached_property
    def _folder_by_meaning(self) -> dict[str | None, str]:
        """A spreadsheet has saved the class 007 as 7, unless another folder could be meant too."""
        meanings = Counter(map(normalised, self.folders))
        return {meaning: x for x in self.folders if (meaning := normalised(x)) and meanings[meaning] == 1}


def _meaning_of_minus_one(stored: Iterable[Counter[str]]) -> Literal["unlabelled", "class"]:
    """It marks the unlabelled where the classes are numbered from 0. Beside 1 alone, or beside words, it is a class."""
    others, has_zero = 0, False
    for counts in stored:
        for name, count in counts.items():
            label = normalised(name)
            if label is None or label == "-1":
                continue
            if not label.isdecimal() and not _THOUSANDS.fullmatch(label):
                return "class"
            others += count
            has_zero |= label == "0"
        if has_zero and others >= _ENOUGH_LABELS:
            break
    return "unlabelled" if has_zero or not others else "class"
