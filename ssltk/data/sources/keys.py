"""Keys that stay unique when several parts make one source."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from ssltk.data.sources import layouts, remote
from ssltk.data.sources.indexed import Files
from ssltk.data.sources.parts import Part
from ssltk.data.sources.source import PEEK
from ssltk.errors import UserError

_PARTS_COMPARED = 3


def kept_apart(parts: Sequence[Part]) -> Sequence[Part]:
    """Where two parts have a key in common, each key begins with the name of its part."""
    if len(parts) < 2 or not _share_keys(parts):
        return parts
    places = [remote.split_query(part.name)[0].partition("://") for part in parts]
    paths = [address if scheme_end else os.path.abspath(path) for path, scheme_end, address in places]
    shared = len(layouts.shared_by(Path(path).parts[:-1] for path in paths))
    names = [Path(*Path(path).parts[shared:]).as_posix() for path in paths]
    taken = Counter(names)
    return [
        replace(part, key_prefix=f"{name if taken[name] == 1 else part.domain or number}/{part.key_prefix}")
        for number, (part, name) in enumerate(zip(parts, names, strict=True))
    ]


def _share_keys(parts: Sequence[Part]) -> bool:
    """Lists of files are compared whole. Of the others, the first keys of the first few in each folder are."""
    seen: set[str] = set()
    looked_at = Counter[str]()
    for part in parts:
        if isinstance(part, Files):
            keys = {record.key for record in part.listed}
        else:
            folder = os.path.dirname(remote.split_query(part.location)[0])
            looked_at[folder] += 1
            if looked_at[folder] > (1 if part.shuffled else _PARTS_COMPARED) or len(looked_at) > PEEK:
                continue
            keys = set()
            with suppress(UserError), closing(part.read_labels()) as records:  # A bad one is named when it is needed.
                keys = {part.key_prefix + record.key for record in islice(records, PEEK)}
        if not seen.isdisjoint(keys):
            return True
        seen |= keys
    return False
