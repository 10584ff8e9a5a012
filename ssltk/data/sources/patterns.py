"""From what a user typed to the files that it names: braces, globs, a split after "#", a folder inside an archive."""

import glob
import operator
import os
import re
from itertools import islice
from pathlib import Path

from braceexpand import braceexpand

from ssltk import urls
from ssltk.data.sources import remote
from ssltk.data.sources.filenames import is_litter, is_tar, suffix_of
from ssltk.errors import UserError, suggestion

MAX_SHARDS = 1_000_000


def without_splits(place: str) -> tuple[str, tuple[str, ...]]:
    """ "labels.csv#val,test" is that file and two splits, unless a file has this very name."""
    match = re.fullmatch(r"(.+)#([\w -]+(?:,[\w -]+)*)", place)
    if not match or os.path.lexists(place):
        return place, ()
    return match[1], tuple(name.strip() for name in match[2].split(","))


def without_inner_folder(place: str) -> tuple[str, str]:
    """ "set.zip/train" is that archive and a folder in it."""
    for slash in re.finditer("/", "" if os.path.lexists(place) else remote.split_query(place)[0]):
        archive, inner = place[: slash.start()], place[slash.end() :]
        if remote.is_url(place):
            found = archive.count("/") > 2 and not re.search(r"[.?]", inner)
        else:
            found = os.path.isfile(archive)
        if found and (is_tar(archive) or suffix_of(archive) == "zip"):
            return archive, inner.strip("/")
    return place, ""


def expand_braces(pattern: str) -> list[str]:
    too_many = UserError(f"{urls.cleaned(pattern)} names more than {MAX_SHARDS:,} shards, which is the limit.")
    # braceexpand lists each range whole before it yields the first name.
    count, nested = 1, re.search(r"\{[^{}]*\{", pattern)
    for start, stop, step in re.findall(r"\{(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?\}", pattern):
        if max(len(start), len(stop), len(step)) > 100:
            raise too_many
        count = (max if nested else operator.mul)(count, abs(int(stop) - int(start)) // (int(step or 1) or 1) + 1)
    if count > MAX_SHARDS:
        raise too_many
    try:
        expanded = list(islice(braceexpand(pattern, escape=False), MAX_SHARDS + 1))
    except ValueError:  # A lone brace is part of a name.
        return [pattern]
    if len(expanded) > MAX_SHARDS:
        raise too_many
    return expanded


def local_paths(place: str) -> list[Path]:
    if os.path.exists(place):
        return [Path(place)]
    return [path for pattern in expand_braces(place) for path in _matches(pattern)]


def _matches(pattern: str) -> list[Path]:
    path = Path(pattern)
    if os.path.exists(path):
        return [path]
    if link := next((x for x in (path, *path.parents) if os.path.islink(x) and not os.path.exists(x)), None):
        raise UserError(f"{link} is a link to {os.readlink(link)}, which leads to nothing or back to itself.")
    # Only the part that does not exist is a pattern: the folders above it may have brackets in their names.
    root = next(parent for parent in path.parents if os.path.exists(parent))
    rest = path.relative_to(root)
    found = sorted(glob.glob(str(rest), root_dir=root, recursive=True))
    if not found:
        siblings = sorted(os.listdir(root)) if root.is_dir() and not glob.has_magic(str(rest)) else []
        raise UserError(f"there is nothing at {pattern}.{suggestion(rest.parts[0], siblings)}")
    return [root / name for name in found if not is_litter(os.path.basename(name))]
