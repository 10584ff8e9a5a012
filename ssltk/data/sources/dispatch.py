"""From what a recipe, a command or a program names to a source."""

import glob
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from ssltk import urls
from ssltk.data import decoder
from ssltk.data.records import Counts, clean_name
from ssltk.data.sources import (
    archives,
    containers,
    folders,
    frames,
    in_memory,
    items,
    keys,
    manifest,
    numpy_files,
    parquet,
    patterns,
    positions,
    remote,
    sample,
)
from ssltk.data.sources.filenames import has_litter, is_parquet, is_tar, suffix_of
from ssltk.data.sources.indexed import Files
from ssltk.data.sources.labels import Naming, are_measurements, is_number
from ssltk.data.sources.parts import Options, Part
from ssltk.data.sources.source import PEEK, Source, stored_in
from ssltk.data.sources.tables import table_reader
from ssltk.errors import UserError
from ssltk.recipe.reader import shown
from ssltk.recipe.settings import Data

_ADVICE = {
    **dict.fromkeys(("xls", "xlsx", "xlsm", "ods", "numbers"), "Save the spreadsheet as CSV."),
    **dict.fromkeys(("7z", "rar", "zst"), "Unpack it first."),
    **dict.fromkeys(("pkl", "pickle", "pt", "pth"), "A pickle could run code: save the images with numpy.savez."),
    **dict.fromkeys(("h5", "hdf5", "mat"), "Load it in Python, and give ssltk.train the array."),
    "arrow": "Open its folder with datasets.load_from_disk, and give ssltk the result, or save that with to_parquet.",
    "json": "Save the labels as CSV, or as JSON Lines with one image a line.",
}


def open_source(spec: Any, layout: str = "auto", data: Data | None = None, split: str | None = "train") -> Source:
    """`split` is what to take of a source that has splits of its own: "train", "val", or None for all."""
    data = data or Data()
    layout_is_given = layout != "auto" and (split is not None or data.layout != "auto")
    options = Options(layout, split, columns=data.columns, root=data.root, layout_is_given=layout_is_given)
    by_patient = data.columns.get("group") != ""
    parts: list[Part] = []
    names = []
    for domain, given in (spec if in_memory.is_table_of_domains(spec) else {None: spec}).items():
        found, name = _open_any(given, options)
        parts += [replace(positions.expanded(part), domain=clean_name(domain), by_patient=by_patient) for part in found]
        names.append(str(domain) if domain else name)
    settled = data.minus_one == "auto" and any(part.minus_one_is_class for part in parts)
    exact = stored_in(parts, exact=True)
    folder_names = frozenset({*exact.classes, *exact.domains})
    naming = Naming(data.spelling, "class" if settled else data.minus_one, partial(_stored_labels, parts), folder_names)
    source = Source(" + ".join(names), [replace(part, naming=naming) for part in keys.kept_apart(parts)])
    if data.spelling != "exact" and _holds_measurements(source):
        if data.columns.get("label", "") != "":
            raise UserError(
                f"data.columns: in {source.name}, the column {data.columns['label']} holds measurements, each of which "
                'would be a class. Name it as `value` to predict a number, or set data.spelling = "exact" for classes.'
            )
        naming = replace(naming, measurements=True)
        source = Source(source.name, [replace(part, naming=naming) for part in source.parts])
    if not source.first:
        raise UserError(f"found no images in {source}. Readable formats: {', '.join(decoder.NAMES)}.")
    return source


def _open_any(given: Any, options: Options) -> tuple[list[Part], str]:
    """The parts, and a name for them."""
    if frames.is_frame(given):
        rows = frames.rows_of(given)
        if not any(map(items.is_image, rows[0].values() if rows else ())):
            return [table_reader.open_frame(rows, options)], "DataFrame"
        return in_memory.open_object(rows, options), "DataFrame"
    given = frames.by_position(given)
    if isinstance(given, list) and any(map(frames.is_frame, given)):
        opened = [_open_any(each, options) for each in given]
        return [part for parts, _ in opened for part in parts], " + ".join(name for _, name in opened)
    places = [given] if in_memory.is_place(given) else given
    if not isinstance(places, list | tuple) or not all(map(in_memory.is_place, places)):
        parts = in_memory.open_object(given, options)
        return parts, parts[0].name
    places = [os.fspath(place) for place in places]
    names = [urls.cleaned(place) if remote.is_url(place) else shown(Path(place)) for place in places[:3]]
    name = " + ".join(names) if len(places) <= 3 else f"{names[0]} + {len(places) - 1:,} more"
    images = [place for place in places if _is_image(place) and os.path.isfile(place)]
    others = places if not images else [place for place in places if not (_is_image(place) and os.path.isfile(place))]
    parts = [part for place in others for part in _open_place(place, options)]
    return parts + _open_images(name, list(map(Path, images)), options), name


def _open_place(place: str, options: Options) -> list[Part]:
    if place.startswith("pipe:"):
        problem = "would run a command, which ssltk never does for data. Give a path or a URL."
        raise UserError(f"'{urls.cleaned(place)}' {problem}")
    if place.startswith("sample:"):
        folder, styled = sample.locate(place)
        plain = _open_folder(folder, options)
        return [Files.of(place, sample.in_three_styles(Source(place, plain).records()))] if styled else plain
    place, named_splits = patterns.without_splits(place)
    options = replace(options, named_splits=named_splits)
    place, inner = patterns.without_inner_folder(place)
    if inner:
        part = (archives.open_tar if is_tar(place) else archives.open_zip)(place, inner, options)
        return [part] if part else []
    if remote.is_url(place):
        return _open_urls(place, options)
    parts: list[Part] = []
    images, others = [], []
    for path in patterns.local_paths(place):
        if path.is_dir():
            parts += _open_folder(path, options)
        elif _is_image(path.name):
            images.append(path)
        elif found := _open_file(path, options):
            parts += found
        elif path.name not in manifest.NAMES:
            others.append(str(path))
    return parts + _open_images(place, images, options) + containers.open_files(dict.fromkeys(others), options)


def _open_file(path: Path, options: Options) -> list[Part]:
    """Nothing for a file that is opened with others of its kind."""
    suffix = suffix_of(path.name)
    if suffix in table_reader.SUFFIXES or (is_parquet(path.name) and not parquet.holds_images(str(path))):
        return [table_reader.open_table(path, options)]
    if suffix == "zip":
        return [archives.open_zip(str(path), "", options)]
    if suffix in ("npy", "npz"):
        return (numpy_files.open_npy if suffix == "npy" else numpy_files.open_npz)(path, options)
    if suffix in _ADVICE and path.name not in manifest.NAMES:
        raise UserError(f"cannot read {path}. {_ADVICE[suffix]}")
    return []


def _open_folder(root: Path, options: Options) -> list[Part]:
    tree = folders.list_folder(root)
    found = tree.containers
    if tree.images and found and is_tar(found[0]):
        raise UserError(
            f"{root} holds both images ({tree.images[0]}) and shards ({found[0]}). "
            "Name the shards with a pattern such as '*.tar', or move them out."
        )
    if found and is_parquet(found[0]) and not parquet.holds_images(str(root / found[0])):
        found = []
    if found or (manifest.NAME in tree.others and not tree.images):
        parts = containers.open_folder(str(root), dict.fromkeys(found), options)
        if tree.images:
            parts[0] = parts[0].noting(f"{len(tree.images):,} image files beside the Parquet files are left out")
        return parts
    if not tree.images and (saved := [path for path in tree.others if suffix_of(path) == "arrow"]):
        return _open_file(root / saved[0], options)
    return [folders.open_folder(root, tree, options)]


def _open_images(name: str, files: Sequence[Path], options: Options) -> list[Part]:
    """Files that were named one by one are labelled as the folder that holds them all would be."""
    if not files:
        return []
    root = Path(os.path.commonpath([os.path.abspath(file.parent) for file in files]))
    by_key = {Path(os.path.abspath(file)).relative_to(root).as_posix(): file for file in files}
    tree = folders.Tree(name, list(by_key))
    return [folders.label_tree(tree, options, by_key.__getitem__, lambda table: b"")]


def _open_urls(pattern: str, options: Options) -> list[Part]:
    parts: list[Part] = []
    files: dict[str, int | None] = {}
    remote.filesystem(pattern)
    for url in patterns.expand_braces(pattern):
        (path, query), name = remote.split_query(url), remote.name_of(url)
        if suffix_of(name) in (*table_reader.SUFFIXES, "npy", "npz", *_ADVICE) and name not in manifest.NAMES:
            raise UserError(f"cannot read {urls.cleaned(url)}: only tar, zip and Parquet are streamed. Download it.")
        if suffix_of(name) == "zip":
            parts.append(archives.open_zip(url, "", options))
        elif remote.is_http(url) and name in ("", *manifest.NAMES):
            parts += containers.open_folder(path.rpartition("/")[0], {}, options, query)
        elif not remote.is_http(url) and glob.has_magic(url):
            files |= _containers_among(url, remote.list_files(url, pattern=True))
        elif remote.is_http(url) or is_tar(name) or is_parquet(name):
            files[url] = None
        else:
            listed = _containers_among(url, remote.list_files(url, pattern=False))
            folder = remote.canonical(url)
            inside = {location.removeprefix(f"{folder}/"): size for location, size in listed.items()}
            parts += containers.open_folder(folder, inside, options)
    return parts + containers.open_files(files, options)


def _containers_among(url: str, listed: dict[str, int | None]) -> dict[str, int | None]:
    tree = folders.Tree(url, others=[name for name in listed if not has_litter(remote.name_of(name))])
    if not tree.containers:
        raise UserError(
            f"found no tar or Parquet files at {urls.cleaned(url)}, among {len(listed):,} files. "
            "Name a zip among them, or download a set of another kind."
        )
    return {name: listed[name] for name in tree.containers}


def _is_image(name: str) -> bool:
    return suffix_of(name) in decoder.SUFFIXES


def _holds_measurements(source: Source) -> bool:
    """A stream is read further only if its first labels are fractions."""
    cells = [part for part in source.parts if not part.exact_names]
    fractions = any(is_number(x.label) and not str(x.label).removeprefix("-").isdecimal() for x in source.first)
    return are_measurements(_stored_labels([part for part in cells if part.stored or fractions]))


def _stored_labels(parts: Sequence[Part]) -> Iterator[Counter[str]]:
    """First those that are counted, and then the others a few at a time, so that the caller may stop early."""
    yield Counts.total(part.stored for part in parts if part.stored).classes
    for part in [part for part in parts if not part.stored]:
        with closing(part.read_labels()) as records:
            while (counts := Counts.of(islice(records, PEEK))).images:
                yield counts.classes
