"""A set that is kept in several files of many images each: tar shards or Parquet, on disk or at URLs."""

import os
import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import replace

from ssltk import urls
from ssltk.data.sources import archives, manifest, parquet, remote, splits
from ssltk.data.sources.filenames import is_parquet
from ssltk.data.sources.parts import Options, Part
from ssltk.data.sources.shards import Shard
from ssltk.errors import UserError

Sizes = Mapping[str, int | None]
"""Files by location, each with its size if a listing gave that."""


def open_files(sizes: Sizes, options: Options) -> list[Part]:
    """Files that the user named, one by one or with a pattern. All are meant, unless a split is named too."""
    split_of = _splits_by_name(map(remote.name_of, sizes))
    if len(set(split_of.values())) < 2:
        return _open(sizes, options)
    chosen = splits.choose("the pattern", split_of.values(), replace(options, split=None))
    sizes = {location: size for location, size in sizes.items() if split_of[remote.name_of(location)] in chosen.taken}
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
    if remote.is_http(folder):  # It cannot be listed.
        sizes = dict.fromkeys(index)
    split_of = {path: entry.split for path, entry in index.items() if entry.split} or _splits_by_name(sizes)
    chosen = splits.choose(name, split_of.values(), options) if split_of else None
    promised = [path for path in index if not chosen or split_of.get(path) in chosen.taken]
    if missing := [path for path in promised if path not in sizes]:
        raise UserError(f"{name}/{missing[0]} is in the manifest but is missing. Copy the set again.")
    if chosen:
        sizes = {path: size for path, size in sizes.items() if split_of.get(path) in chosen.taken}
        options = replace(options, named_splits=())
        _refuse_several_sets(name, sizes)
    parts = _open({f"{folder}/{path}{query}": size for path, size in sizes.items()}, options)
    return [chosen.noted_on(part) for part in parts] if chosen else parts


def _splits_by_name(paths: Iterable[str]) -> dict[str, str]:
    """As in train-00000.tar, or data/validation/0000.parquet. Beside a training split, unnamed files belong to it."""
    found = {path: splits.word_in(path) for path in paths}
    training = next((word for word in found.values() if word and splits.role_of(word) == "train"), None)
    named = {path: split for path, word in found.items() if (split := word or training)}
    return named if len(named) == len(found) else {}


def _refuse_several_sets(name: str, paths: Iterable[str]) -> None:
    """A repository on the Hub often holds the same images more than once, at other sizes or with other labels."""
    if name.startswith("hf://"):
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
