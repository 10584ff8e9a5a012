"""What a label means, however it is spelled and whichever kind of source it comes from."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from ssltk.data.records import clean_name

# "None", "na" and "Na" are not here: they are a severity, a syllable and an element.
_MISSING = re.compile(r"NA|<NA>|\\N|#(?:DIV/0!|VALUE!|REF!|NUM!|NAME\?)|(?i:#?n/a|nan|null|unlabell?ed)")
# Three zeros are left alone, since "1,000" and "1.000" may each be a thousand.
_WHOLE = re.compile(r"([+-]?[0-9]{1,18})(?:[.,](?:0{1,2}|0{4,}))?")
# The exponent's sign is required, since 2E10 is a well of a plate.
_SCIENTIFIC = re.compile(r"-?[0-9](?:\.[0-9]{1,30})?[eE]\+0?[0-9]")
_THOUSANDS = re.compile(r"\d{1,3}(?:[,.\s]\d{3})+")
_AS_ASCII = {0x2212: "-", 0xFF0D: "-"} | {0xFF10 + digit: str(digit) for digit in range(10)}
_ENOUGH_LABELS = 1000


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


def several(value: object) -> tuple[str, ...]:
    """The names in a list, or in a text with "|" between them."""
    items = value if isinstance(value, list | tuple) else value.split("|") if isinstance(value, str) else []
    return tuple(dict.fromkeys(filter(None, map(clean_name, items))))


@dataclass
class Naming:
    """Turns the labels that a source's parts store into its classes."""

    literal: bool = True
    minus_one: Literal["auto", "unlabelled", "class"] = "auto"
    stored_labels: Callable[[], Iterable[Counter[str]]] = tuple
    """The whole source's labels, a few at a time. They are read only if a -1 turns up."""

    def label(self, stored: str) -> str | None:
        name = stored if self.literal else normalised(stored)
        if name != "-1":
            return name
        if self.minus_one == "auto":
            self.minus_one = "class" if self.literal else _meaning_of_minus_one(self.stored_labels())
        return name if self.minus_one == "class" else None

    def domain(self, stored: str) -> str | None:
        return stored if self.literal else normalised(stored)

    def notes(self, classes: Counter[str], domains: Counter[str]) -> list[str]:
        """What was made of the stored names, wherever someone could have meant otherwise."""
        notes = []
        if not self.literal:
            for kind, names in (("label", classes), ("domain", domains)):
                if missing := sorted(name for name in names if normalised(name) is None):
                    notes.append(f"{', '.join(missing)} means no {kind}")
        if any(normalised(name) == "-1" for name in classes):
            notes.append(f"-1 {'is a class' if self.label('-1') else 'means no label'} (data.minus_one)")
        named = set(filter(None, map(normalised, classes)))
        words = sorted(name for name in named if not name.removeprefix("-").isdecimal())
        if 0 < len(words) <= 3 and 2 * len(words) < len(named):
            notes.append(f"classes that are no whole numbers, as the others are: {', '.join(words)}")
        spellings: dict[str | None, str] = {}
        for name in sorted(classes):
            if (label := self.label(name)) and spellings.setdefault(label, name) != name:
                return [*notes, f"spellings such as {spellings[label]} and {name} are one class"]
        return notes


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
