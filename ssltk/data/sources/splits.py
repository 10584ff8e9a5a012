"""Tell a set's splits by their names, and choose among them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TypeVar
from unicodedata import normalize

from ssltk.data.records import clean_name
from ssltk.data.sources.labels import normalised
from ssltk.data.sources.parts import Options, Part
from ssltk.errors import UserError, unknown

SomePart = TypeVar("SomePart", bound=Part)
_ROLES = {
    **dict.fromkeys(("train", "training", "trainval", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "valset", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing", "testset", "holdout", "pred", "predict"), "test"),
    **dict.fromkeys(("unlabeled", "unlabelled", "unsupervised", "extra"), "unlabelled"),
}


def words_of(name: str) -> list[str]:
    """In lower case and without digits: "SegTrain_2017" has seg and train."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def role_of(name: str) -> str | None:
    """One of "train", "val", "test" and "unlabelled"."""
    return _ROLES.get(word_in(name) or "")


def word_in(name: str) -> str | None:
    """The last word that names a split."""
    return next((word for word in reversed(words_of(name)) if word in _ROLES), None)


def name_in(cell: object) -> str:
    """The split that a table's cell names, which is blank if it names none."""
    name = normalize("NFKC", clean_name(cell) or "")
    return (name if role_of(name) else normalised(name) or "").lower()


def other_words_of(name: str) -> tuple[str, ...]:
    return tuple(word for word in words_of(name) if word not in _ROLES)


@dataclass(frozen=True)
class Chosen:
    taken: tuple[str, ...]
    left: tuple[str, ...] = ()

    def noted_on(self, part: SomePart) -> SomePart:
        if not self.left:
            return part
        left = ", ".join(name or "(blank)" for name in self.left)
        return replace(part, other_splits=self.left).noting(f"the split {', '.join(self.taken)}, without {left}")


def choose(where: str, found: Iterable[str], options: Options) -> Chosen:
    """The splits that are named after "#" or, failing that, the ones that suit what the source is opened for."""
    names = sorted(set(found))
    if options.named_splits:
        taken = [name for wanted in options.named_splits for name in _named(where, wanted, names)]
    elif options.split is None or len(names) < 2:
        taken = names
    elif options.split == "train":
        taken = _with_role(names, "train", "unlabelled")
    else:
        taken = _with_role(names, "val") or _with_role(names, "test")
    if names and not taken:
        shown = ", ".join(name or "(blank)" for name in names[:12])
        raise UserError(
            f"{where} has the splits {shown}, and none is named like '{options.split}'. "
            f"Name those to use, as in '{where}#{','.join(filter(None, names[:2]))}'."
        )
    return Chosen(tuple(taken), tuple(name for name in names if name not in taken))


def refuse_named(where: str, options: Options) -> None:
    if options.named_splits:
        raise UserError(f"{where} has no splits, so '#{','.join(options.named_splits)}' names nothing. Leave it out.")


def _with_role(names: list[str], *roles: str) -> list[str]:
    return [name for name in names if role_of(name) in roles]


def _named(where: str, wanted: str, names: list[str]) -> list[str]:
    found = [name for name in names if name.casefold() == wanted.casefold()]
    if not found and wanted.lower() in _ROLES:
        found = _with_role(names, _ROLES[wanted.lower()])
    if not found:
        raise UserError(f"{where}: {unknown('split', wanted, filter(None, names))}")
    return found
