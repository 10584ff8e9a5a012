"""Find the file that a table's cell names: with or without its extension, and in whichever folder beside the table."""

import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from unicodedata import normalize
from urllib.parse import unquote

from ssltk import urls
from ssltk.data import decoder
from ssltk.data.sources import layouts, splits
from ssltk.data.sources.filenames import is_litter, suffix_of
from ssltk.data.sources.labels import normalised
from ssltk.errors import UserError

_SEARCH_DEPTH, _SEARCH_FOLDERS = 3, 20_000


def as_path(cell: object) -> str:
    """Of a URL, only its path. Label Studio names a local file in the query."""
    text = str(cell)
    if "/local-files/?d=" in text:
        text = "/" + unquote(text.partition("?d=")[2])
    elif "://" in text:
        text = unquote(re.sub(r"^.*?://[^/]*|[?#].*", "", urls.cleaned(text)))
    return posixpath.normpath(text.replace("\\", "/"))


def is_absolute(path: str) -> bool:
    return bool(re.match(r"/|[A-Za-z]:/", path))


class Names:
    """Paths that are matched as loosely as a spreadsheet, or another system's disk, may have changed them."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.exact = set(paths)

    def find(self, path: str) -> list[str]:
        return [path] if path in self.exact else self._loose.get(_loosely(path), [])

    @cached_property
    def _loose(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for path in sorted(self.exact):
            found[_loosely(path)].append(path)
            if _is_image(path):
                found[_loosely(path.rpartition(".")[0])].append(path)
        return found


class Disk:
    """The files under one folder, which is listed only as far as it is asked about."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._listings: dict[str, tuple[Names, list[str]]] = {}

    def find(self, path: str) -> list[str]:
        folder, name = posixpath.split(path)
        names = self._listing(folder)[0]
        if not names.exact:
            folder = self._respelled(folder)
            names = self._listing(folder)[0]
        return [posixpath.join(folder, found) for found in names.find(name)]

    def search(self, path: str) -> dict[str, list[str]]:
        """The files whose paths end as this one does, by the folder from which it would lead to them."""
        *folders, name = path.split("/")
        found = defaultdict(list)
        for file in self._by_name.get(_loosely(name), []):
            above = file.split("/")[:-1]
            start = len(above) - len(folders)
            if start >= 0 and list(map(_loosely, above[start:])) == list(map(_loosely, folders)):
                found["/".join(above[:start])].append(file)
        return found

    def has(self, cell: str) -> bool:
        path = as_path(cell)
        end = posixpath.basename(path) if is_absolute(path) else path
        return bool(cell) and bool(self.find(path) or self.search(end))

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        found, level = defaultdict(list), [""]
        for _ in range(_SEARCH_DEPTH + 1):
            for folder in level:
                for name in filter(_is_image, sorted(self._listing(folder)[0].exact)):
                    for key in (name, name.rpartition(".")[0]):
                        found[_loosely(key)].append(posixpath.join(folder, name))
            level = [posixpath.join(folder, name) for folder in level for name in self._listing(folder)[1]]
            del level[_SEARCH_FOLDERS:]
        return found

    def _respelled(self, folder: str) -> str:
        parent, name = posixpath.split(folder)
        if not name or name in (".", "..") or os.path.isdir(self.root / folder):
            return folder
        parent = self._respelled(parent)
        matching = [other for other in self._listing(parent)[1] if _loosely(other) == _loosely(name)]
        return posixpath.join(parent, matching[0] if len(matching) == 1 else name)

    def _listing(self, folder: str) -> tuple[Names, list[str]]:
        """A folder's files, and its subfolders."""
        if folder not in self._listings:
            try:
                entries = list(os.scandir(self.root / folder))
            except (OSError, ValueError):
                entries = []
            kinds = {entry.name: _kind_of(entry) for entry in entries}
            folders = sorted(name for name, kind in kinds.items() if kind == "folder" and not is_litter(name))
            self._listings[folder] = Names(name for name, kind in kinds.items() if kind == "file"), folders
        return self._listings[folder]


def locate(table: Path, disk: Disk, paths: Sequence[str], hints: Sequence[str]) -> tuple[list[list[str]], list[str]]:
    """Each path's matches, and the folders that they were found in if those are not the disk's own.

    `hints` has each row's split, which settles between folders such as train/ and test/ with the same names in them.
    """
    direct = [disk.find(path) for path in paths]
    if 2 * sum(map(bool, direct)) >= len(paths):
        return direct, []
    if all(map(is_absolute, paths)) and (moved := _moved(disk, paths)):
        return locate(table, disk, moved[1], [hint or moved[0] for hint in hints])
    searched = [
        _suited(disk.search(path), splits.role_of(hint) or splits.role_of(table.stem))
        for path, hint in zip(paths, hints, strict=True)
    ]
    if not any(searched):
        for folder in ("..", "../images"):
            if all(disk.find(f"{folder}/{path}") for path in paths[:20]):
                return [disk.find(f"{folder}/{path}") for path in paths], [folder]
    covered = Counter(folder for found in searched for folder in found)
    complete = [folder for folder, count in covered.items() if count == sum(map(bool, searched))]
    if len(complete) > 1:
        complete = [folder for folder in complete if splits.words_of(table.stem) == splits.words_of(folder)] or complete
    if len(complete) == 1:
        return [found.get(complete[0], []) for found in searched], complete
    if ambiguous := next((found for found in searched if len(found) > 1), None):
        first, second = (str(disk.root / folder) for folder in list(ambiguous)[:2])
        raise UserError(
            f"{table} names images that are both in {first} and in {second}. "
            f"Say which folder its paths start from, as in data.root={first}."
        )
    return [next(iter(found.values()), []) for found in searched], sorted(covered)


def _moved(disk: Disk, paths: Sequence[str]) -> tuple[str, list[str]] | None:
    """Paths of another machine, or of a labelling tool's server, without as few of their shared folders as need be.

    It first gives the last two folders that were dropped, which may name a split.
    """
    shared = layouts.shared_by(map(layouts.folder_of, paths))
    for depth in range(1, len(shared) + 1):
        rest = [path.split("/", depth)[depth] for path in paths]
        if any(disk.find(path) or disk.search(path) for path in rest[:20]):
            return "/".join(shared[:depth][-2:]), rest
    return None


def _suited(found: dict[str, list[str]], role: str | None) -> dict[str, list[str]]:
    """The folders of the row's own split, if there are any. Test ids never name images of another split."""
    if role is None:
        return found
    roles = {folder: splits.role_of(folder) for folder in found}
    own = {folder: files for folder, files in found.items() if roles[folder] == role}
    others = (None, "train") if role == "val" else (None,)
    return own or {folder: files for folder, files in found.items() if roles[folder] in others}


def _loosely(path: str) -> str:
    """A spreadsheet also turns the id 007 into 7."""
    folded = normalize("NFKC", path).casefold()
    return (normalised(folded) or folded) if folded[:1].isdecimal() else folded


def _is_image(name: str) -> bool:
    return suffix_of(name) in decoder.SUFFIXES or suffix_of(name) == "npy"


def _kind_of(entry: os.DirEntry[str]) -> str | None:
    try:
        return "folder" if entry.is_dir() else "file" if entry.is_file() else None
    except OSError:  # A link to itself.
        return None
