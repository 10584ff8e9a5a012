"""Labels that are hidden from a method that trains on labels, so that some images are left to score."""

import os
import random
from collections import defaultdict
from dataclasses import dataclass

from ssltk.data.records import Record
from ssltk.data.sources import Files, Source

WITHHELD_SHARE, WITHHELD_AMONG = 0.2, 50_000


@dataclass(frozen=True)
class Withheld:
    """Says which images have their labels hidden from training. It goes by content, so a copy is hidden too."""

    digests: frozenset[bytes]
    groups: frozenset[bytes] = frozenset()

    @classmethod
    def choose(cls, source: Source, val: Source | None) -> "Withheld":
        """Those of a `val` that lies within the source. Without a `val`, a seeded fifth of each class's groups.

        A class's only label is never taken.
        """
        if val:
            inside = val.records() if _lies_within(val, source) else ()
            return cls(frozenset(record.digest() for record in inside))
        by_class: dict[str, set[bytes]] = defaultdict(set)
        members: dict[bytes, set[bytes]] = defaultdict(set)
        for record in source.sample(WITHHELD_AMONG):
            if record.classes:
                digest = record.digest()
                group = _name_of_group(record) or digest
                if record.group is None or group not in members:  # A group of several classes counts for its first.
                    by_class[record.classes[0]].add(group)
                members[group].add(digest)
        chosen: list[bytes] = []
        for groups in by_class.values():
            if len(groups) > 1:
                chosen += random.Random(0).sample(sorted(groups), max(1, round(WITHHELD_SHARE * len(groups))))
        return cls(frozenset(digest for group in chosen for digest in members[group]), frozenset(chosen))

    def __call__(self, record: Record) -> bool:
        return _name_of_group(record) in self.groups or record.digest() in self.digests


def _name_of_group(record: Record) -> bytes | None:
    return None if record.group is None else ascii(record.group).encode()


def _lies_within(val: Source, source: Source) -> bool:
    """A quick look by name, before training. Whatever it misses is found by content afterwards, and is not scored."""
    shards = {os.path.realpath(part.location) for part in source.parts if not part.random_access}
    if all(os.path.realpath(part.location) in shards for part in val.parts):
        return True
    wanted = {(os.path.basename(record.key), record.classes): record for record in val.first}
    listed = (record for part in source.parts if isinstance(part, Files) for record in part.listed)
    found = set()
    for record in listed:
        name = os.path.basename(record.key), record.classes
        if name in wanted and name not in found and record.digest() == wanted[name].digest():
            found.add(name)
    return 2 * len(found) > len(wanted)
