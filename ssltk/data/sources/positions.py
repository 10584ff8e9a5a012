"""OME-TIFFs on disk as one record for each position, however those are spread over files."""

import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ssltk.data import ome
from ssltk.data.records import Content, Counts, Record
from ssltk.data.sources.filenames import suffix_of
from ssltk.data.sources.indexed import Files
from ssltk.data.sources.parts import Part

_SUFFIXES = ("tif", "tiff", "btf")


@dataclass
class _FromPositions:
    positions: dict[str, ome.Position]
    otherwise: Callable[[Record], Content] | None

    def __call__(self, record: Record) -> Content:
        with suppress(Exception):  # The decoder then refuses the file, and it is reported as skipped.
            if position := self.positions.get(record.key):
                return position.read()
        return self.otherwise(record) if self.otherwise else record.content


def expanded(part: Part) -> Part:
    """A position has the labels of the first of its files that the part lists."""
    if not isinstance(part, Files):
        return part
    keys, covered = _maybe_ome(part), set[Path]()
    owned = defaultdict[str, list[ome.Position]](list)
    for path in keys:
        with suppress(Exception):  # A damaged file is reported when it is read.
            found = [] if path in covered else [x for x in ome.positions(path) if x.files.isdisjoint(covered)]
            for position in found:
                covered |= position.files
                if owners := sorted(keys.keys() & position.files):
                    owned[keys[owners[0]]].append(position)
    if not owned:
        return part
    listed, positions, replaced = [], {}, {keys[path] for path in keys.keys() & covered}
    for record in part.listed:
        if record.key not in replaced:
            listed.append(record)
        for number, position in enumerate(own := owned[record.key]):
            listed.append(replace(record, key=f"{record.key}/{number}", mask=None) if own[1:] else record)
            positions[listed[-1].key] = position
    load = _FromPositions(positions, part.load)
    return replace(part, listed=listed, length=len(listed), stored=Counts.of(listed), load=load)


def _maybe_ome(part: Files) -> dict[Path, str]:
    """The keys of the TIFFs that are named so, or of all of them if the first is OME."""
    tiffs = [(x.content, x.key) for x in part.listed if isinstance(x.content, Path) and suffix_of(x.key) in _SUFFIXES]
    every = False
    with suppress(Exception):
        every = ome.is_ome(tiffs[0][0])
    return {Path(os.path.realpath(path)): key for path, key in tiffs if every or ".ome." in path.name.lower()}
