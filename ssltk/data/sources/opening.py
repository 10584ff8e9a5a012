"""From what a recipe or a command names to a source."""

import glob
import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from braceexpand import braceexpand

from ssltk.data import decoding
from ssltk.data.records import clean_name
from ssltk.data.sources import folders, manifest, objects, remote, sample
from ssltk.data.sources.parts import Files, Options, Part
from ssltk.data.sources.shards import Shard
from ssltk.data.sources.source import Source
from ssltk.data.sources.tables import TABLE_SUFFIXES, read_table
from ssltk.errors import UserError, unknown
from ssltk.recipe.reading import shown
from ssltk.recipe.settings import Data
from ssltk.urls import cleaned

MAX_SHARDS = 1_000_000


def open_source(spec: Any, layout: str = "auto", data: Data | None = None, split: str | None = "train") -> Source:
    by_domain = spec if objects.is_table_of_domains(spec) else {None: spec}
    parts: list[Part] = []
    names = []
    for domain, places in by_domain.items():
        places = [places] if objects.is_place(places) else places
        if isinstance(places, list) and all(map(objects.is_place, places)):
            places = list(map(str, places))
            found = [part for place in places for part in _open(place, layout)]
            names += [domain] if domain else [cleaned(x) if remote.is_url(x) else shown(Path(x)) for x in places]
        else:
            found = objects.open_object(places, Options(layout, split))
            names.append(domain or found[0].name)
        for part in found:
            part.domain = clean_name(domain)
        parts += found
    source = Source(" + ".join(names), parts)
    if not source.first:
        raise UserError(f"found no images in {source}. Readable formats: {', '.join(decoding.FORMATS)}.")
    return source


def _open(place: str, layout: str) -> list[Part]:
    if place.startswith("pipe:"):
        raise UserError(f"'{place}' would run a command, which ssltk never does for data. Give a path or a URL.")
    if place.startswith("sample:"):
        folder, styled = sample.locate(place)
        plain = _open_folder(folder, layout)
        return (
            [Files(location=place, listed=sample.in_three_styles(Source(place, plain).records()))] if styled else plain
        )
    if remote.is_url(place):
        return _with_manifests([url for pattern in _expand_braces(place) for url in _match_remote(pattern)])
    paths = [Path(place)] if os.path.exists(place) else [x for item in _expand_braces(place) for x in _match(item)]
    parts: list[Part] = []
    shards, images = [], []
    for path in paths:
        if path.is_dir():
            parts += _open_folder(path, layout)
        elif path.suffix.lower() in TABLE_SUFFIXES:
            parts.append(Files(location=str(path), listed=read_table(path)))
        elif folders.suffix_of(path.name) in decoding.SUFFIXES:
            images.append(path)
        elif path.suffix.lower() in (".xls", ".xlsx", ".ods", ".zip"):
            raise UserError(f"cannot read {path}. Save a spreadsheet as CSV, and unpack a zip file.")
        elif path.name != manifest.NAME:
            shards.append(str(path))
    if images:
        root = Path(os.path.commonpath([image.parent for image in images]))
        relative = [image.relative_to(root).as_posix() for image in images]
        parts.append(Files(location=place, listed=folders.label_by_path(root, relative, layout)))
    return [*parts, *_with_manifests(shards)]


def _open_folder(root: Path, layout: str) -> list[Part]:
    listing = folders.list_folder(root)
    if listing.images and listing.shards:
        raise UserError(
            f"{root} holds both images ({listing.images[0]}) and shards ({listing.shards[0]}). "
            "Name the shards with a pattern such as '*.tar', or move them out."
        )
    promised = [shard.location for shard in _read_manifest(str(root)).values()]
    if missing := [location for location in promised if not os.path.exists(location)]:
        raise UserError(f"{missing[0]} is in the manifest but is missing. Copy the set again.")
    if listing.shards:
        return _with_manifests([str(root / name) for name in listing.shards])
    return [
        Files(location=str(root), listed=folders.label_by_path(root, listing.images, layout), left_out=listing.left_out)
    ]


def _expand_braces(pattern: str) -> list[str]:
    try:
        expanded = list(islice(braceexpand(pattern, escape=False), MAX_SHARDS + 1))
    except ValueError:  # A lone brace is part of a name.
        return [pattern]
    if len(expanded) > MAX_SHARDS:
        raise UserError(f"{pattern} names more than {MAX_SHARDS:,} shards, which is the limit.")
    return expanded


def _match(pattern: str) -> list[Path]:
    path = Path(pattern)
    if os.path.exists(path):
        return [path]
    # Only the part that does not exist is a pattern: the folders above it may have brackets in their names.
    root = next(parent for parent in path.parents if os.path.exists(parent))
    rest = path.relative_to(root)
    found = sorted(glob.glob(str(rest), root_dir=root, recursive=True))
    if not found:
        siblings = sorted(os.listdir(root)) if root.is_dir() and not glob.has_magic(str(rest)) else []
        guess = unknown("name", rest.parts[0], siblings).partition("'.")[2].partition(" Available")[0]
        raise UserError(f"there is nothing at {pattern}.{guess}")
    return [root / name for name in found if not folders.is_litter(os.path.basename(name))]


def _match_remote(url: str) -> Iterator[str]:
    filesystem = remote.filesystem(url)
    if url.startswith("http") or (url.endswith(folders.SHARD_SUFFIXES) and not glob.has_magic(url)):
        yield url
        return
    try:
        names = filesystem.glob(url if glob.has_magic(url) else f"{url.rstrip('/')}/*")
    except Exception as error:  # Each of fsspec's back ends has its own family of errors.
        raise UserError(f"cannot list {url}: {error}") from None
    scheme = url.partition("://")[0]
    yield from (f"{scheme}://{name}" for name in sorted(names) if name.endswith(folders.SHARD_SUFFIXES))


def _with_manifests(locations: list[str]) -> list[Part]:
    manifests: dict[str, dict[str, Shard]] = {}
    shards: list[Part] = []
    for location in locations:
        folder, name = os.path.split(location)
        if folder not in manifests:
            manifests[folder] = _read_manifest(folder)
        shard = replace(manifests[folder].get(name) or Shard(location=location), location=location)
        if not remote.is_url(location):
            size = os.path.getsize(location) if os.path.exists(location) else 0
            if shard.size not in (None, size):
                raise UserError(f"{location} has {size:,} bytes, and its manifest says {shard.size:,}. Copy it again.")
            shard.size = size
        shards.append(shard)
    return shards


def _read_manifest(folder: str) -> dict[str, Shard]:
    try:
        with remote.open_bytes(f"{folder or '.'}/{manifest.NAME}") as file:
            content = file.read()
    except UserError:
        return {}
    return manifest.parse_manifest(content, folder or ".")
