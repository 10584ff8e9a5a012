"""A set that is kept in several files of many images each: tar shards or Parquet, on disk or at URLs."""

import os
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from ssltk import urls
from ssltk.data.sources import archives, cards, manifest, parquet, remote, splits
from ssltk.data.sources.filenames import is_parquet
from ssltk.data.sources.parts import Options, Part
from ssltk.data.sources.shards import Shard
from ssltk.errors import UserError

Sizes = Mapping[str, int | None]
"""Files by location, each with its size if a listing gave that."""
_HUB_SHARD = re.compile(r"([\w.]+)-\d{5}-of-\d{5}")


def open_files(sizes: Sizes, options: Options) -> list[Part]:
    """Files that the user named, one by one or with a pattern. All are meant, unless a split is named too."""
    by_split = _splits_by_name(list(map(remote.name_of, sizes)), options)
    if len(by_split) < 2:
        return _open(sizes, options)
    chosen = splits.choose("the pattern", by_split, replace(options, split=None))
    names = {name for split in chosen.taken for name in by_split[split]}
    sizes = {location: size for location, size in sizes.items() if remote.name_of(location) in names}
    parts = _open(sizes, replace(options, named_splits=()))
    if len(chosen.taken) > 1 and options.split:
        parts[0] = parts[0].noting(f"the splits {', '.join(chosen.taken)} together")
    return parts


def _open(sizes: Sizes, options: Options) -> list[Part]:
    tables = {location: size for location, size in sizes.items() if is_parquet(remote.name_of(location))}
    shards = _with_indexes({location: size for location, size in sizes.items() if location not in tables}, options)
    if shards and shards[0].length is None and archives.holds_a_folder(shards[0].location):
        if len(shards) == 1 or options.layout not in ("auto", "flat"):
            shards = [archives.open_tar(shard.location, "", options) or shard for shard in shards]
        elif options.layout == "auto":
            shards[0] = shards[0].noting("folders in several shards mean nothing unless data.layout says what they are")
    elif shards:
        splits.refuse_named(shards[0].name, options)
    return shards + (parquet.open_parquet(tables, options) if tables else [])


def open_folder(folder: str, sizes: Sizes, options: Options, query: str = "") -> list[Part]:
    """A folder's files, by their paths in it. Where they are of several splits, one is taken."""
    name = urls.cleaned(folder)
    index = manifest.read_index(folder, query)
    declared = cards.BySplit()
    if remote.is_http(folder):  # It cannot be listed.
        sizes = dict.fromkeys(index)
    elif not index:
        declared, options = cards.configuration(folder, sizes, options)
    for path, entry in index.items():
        declared.setdefault(entry.split or "", []).append(path)
    on_card = bool(declared) and not index
    undeclared = declared.pop("", [])
    paths = undeclared if on_card else [*sizes, *(path for path in undeclared if path not in sizes)]
    by_split = declared or _splits_by_name(paths, options)
    chosen = splits.choose(name, by_split, options) if by_split else None
    if chosen:
        if not declared:
            _refuse_strays(name, by_split, chosen, options)
        if not on_card:
            _refuse_several_sets(name, [by_split[split] for split in chosen.taken])
        paths = sorted({path for split in chosen.taken for path in by_split[split]})
        options = replace(options, named_splits=())
    if missing := [path for path in paths if path not in sizes]:
        raise UserError(f"{name}/{missing[0]} is in the manifest but is missing. Copy the set again.")
    wanted = set(paths)
    parts = _open({f"{folder}/{path}{query}": size for path, size in sizes.items() if path in wanted}, options)
    return [chosen.noted_on(part) for part in parts] if chosen else parts


def _splits_by_name(paths: Collection[str], options: Options) -> cards.BySplit:
    """As in train-00000.tar or query/0000.parquet. Names are splits only if one is a usual split's, or is asked for."""
    found = cards.BySplit()
    for path in paths:
        sharded = _HUB_SHARD.match(posixpath.basename(path))
        own = re.sub(r"[-_]?\d+(-of-\d+)?$", "", posixpath.basename(path).partition(".")[0])
        above = posixpath.basename(posixpath.dirname(path))
        if sharded and (splits.role_of(sharded[1]) or not splits.role_of(path)):
            split = sharded[1]
        else:
            split = splits.word_in(path) or own or above or "train"
        found.setdefault(split, []).append(path)
    by_the_hub = all(_HUB_SHARD.match(posixpath.basename(path)) for path in paths)
    usual = any(map(splits.word_in, paths))
    return found if usual or options.named_splits or (by_the_hub and len(found) > 1) else {}


def _refuse_strays(name: str, by_split: cards.BySplit, chosen: splits.Chosen, options: Options) -> None:
    """Beside train-0.tar, more-0.tar may hold more to train on. Named as the Hub names its shards, it is a split."""
    strays = [x for x in chosen.left if not splits.role_of(x) and not _HUB_SHARD.search(by_split[x][0])]
    if strays and options.split == "train" and not options.named_splits:
        taken = ",".join(chosen.taken)
        raise UserError(
            f"cannot tell whether {by_split[strays[0]][0]} in {name} is to be trained on, or is a split of its own. "
            f"Name those to use, as in '{name}#{taken}' or '{name}#{taken},{strays[0]}'."
        )


def _refuse_several_sets(name: str, by_split: Iterable[list[str]]) -> None:
    """A repository on the Hub often holds the same images more than once, at other sizes or with other labels."""
    for paths in by_split if name.startswith("hf://") else ():
        folders = sorted({posixpath.dirname(path) for path in paths})
        if len(folders) > 1:
            raise UserError(f"{name} holds several sets: {', '.join(folders[:8])}. Name one, as {name}/{folders[0]}.")


def _with_indexes(sizes: Sizes, options: Options) -> list[Part]:
    indexes: dict[str, dict[str, manifest.Entry]] = {}
    shards: list[Part] = []
    for location, size in sizes.items():
        path, query = remote.split_query(location)
        folder, name = os.path.split(path)
        if folder not in indexes:
            indexes[folder] = manifest.read_index(folder, query)
        entry = indexes[folder].get(name, manifest.Entry())
        size = size if remote.is_url(location) else remote.size_of(location)
        if None not in (size, entry.size) and size != entry.size:
            problem = f"has {size:,} bytes, and its manifest says {entry.size:,}"
            raise UserError(f"{urls.cleaned(location)} {problem}. Copy it again.")
        shards.append(
            Shard(
                location=location,
                length=entry.length,
                stored=entry.counts,
                size=size or entry.size,
                shuffled=entry.counts is not None,
                minus_one_is_class=entry.minus_one_is_class,
                exact_names=entry.exact_names,
                named={} if entry.counts else options.columns,
            )
        )
    return shards
