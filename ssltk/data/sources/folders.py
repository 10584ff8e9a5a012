"""Find the images in a folder, on disk or in an archive, and label them by their paths or by a table among them."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from ssltk.data import decoder
from ssltk.data.records import Record
from ssltk.data.sources import layouts, numpy_files, splits
from ssltk.data.sources.filenames import is_annotation, is_litter, is_parquet, is_tar, suffix_of
from ssltk.data.sources.parts import Files, Options
from ssltk.data.sources.tables import table_reader
from ssltk.errors import UserError

# Most RAW files are TIFFs that would decode to their thumbnail, and sidecar files are too many to open one by one.
_NEVER_IMAGES = {
    *("heic", "heif", "raw", "dng", "cr2", "cr3", "nef", "nrw", "arw", "orf", "rw2", "raf", "pef", "srw", "3fr", "iiq"),
    *("txt", "json", "xml", "xmp", "csv", "cls", "npy"),
}
METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "_classes.csv")
"""The tables that Hugging Face and Roboflow keep among the images."""


@dataclass
class Tree:
    """A folder's files, as paths relative to it."""

    name: str
    images: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)

    @property
    def containers(self) -> list[str]:
        """Its shards, or else its Parquet files. Beside shards, or a folder of its name, one only describes those."""
        folders = {image.partition("/")[0] for image in self.images}
        parquet = [name for name in self.others if is_parquet(name) and not is_metadata(name)]
        parquet = [name for name in parquet if name.rpartition(".")[0] not in folders]
        return [name for name in self.others if is_tar(name)] or parquet


def is_metadata(path: str) -> bool:
    return os.path.basename(path).lower() in METADATA


def list_folder(root: Path) -> Tree:
    tree = Tree(str(root))
    for path in _walk(root, "", {os.path.realpath(root)}):
        suffix = suffix_of(path)
        worth_a_look = suffix not in _NEVER_IMAGES and not is_tar(path)
        is_image = suffix in decoder.SUFFIXES or (worth_a_look and decoder.size_of(root / path))
        (tree.images if is_image else tree.others).append(path)
    return tree


def open_folder(root: Path, tree: Tree, options: Options) -> Files:
    """A folder without pictures may hold one .npy file for each image."""
    of_arrays = not tree.images
    if of_arrays:
        stacks = [path for path in tree.others if suffix_of(path) == "npy"]
        tree = Tree(tree.name, stacks, [path for path in tree.others if suffix_of(path) != "npy"])
        for path in stacks[:20]:
            numpy_files.refuse_unless_one_image(root / path)
    part = label_tree(tree, options, lambda path: Record(path, root / path), lambda path: (root / path).read_bytes())
    if options.layout == "auto" and (unused := label_tables(tree.others)):
        part = part.noting(f"to take labels from {unused[0]}, give that file as the source")
    return replace(part, load=numpy_files.load_image) if of_arrays else part


def label_tree(tree: Tree, options: Options, blank: Callable[[str], Record], read: Callable[[str], bytes]) -> Files:
    """`blank` makes an image's record, without labels, and `read` gives a table's bytes."""
    left_out = Counter[str]()
    images = _without_annotations(tree.images, left_out)
    chosen, shortened = _choose_split(tree.name, images, options)
    tabled = table_reader.Labelled()
    if options.layout == "auto" or options.split or options.named_splits:
        folders = {folder[:depth] for folder in map(layouts.folder_of, shortened) for depth in range(len(folder) + 1)}
        metadata = [path for path in tree.others if is_metadata(path) and layouts.folder_of(path) in folders]
        table_options = replace(options, named_splits=()) if chosen else options
        tabled = table_reader.read_metadata(tree.name, {path: read(path) for path in metadata}, images, table_options)
    if not chosen and not tabled.chosen:
        splits.refuse_named(tree.name, options)
    shortened = {image: short for image, short in shortened.items() if image not in tabled.in_other_splits}
    if options.layout == "auto" and options.split:
        layouts.refuse_splits(tree.name, map(layouts.folder_of, shortened.values()))
    by_table = tabled.has_labels and options.layout == "auto"
    # Folders say nothing once a table gives the labels: an image that it leaves out has none.
    layout = "flat" if by_table else options.layout
    meanings = layouts.interpret(tree.name, shortened.values(), layout, _buckets(tree.others))
    records = []
    for image, short in shortened.items():
        record, names = blank(image), meanings.names[layouts.folder_of(short)]
        if by_table and (row := tabled.rows.get(image)):
            records.append(replace(row, key=record.key, content=record.content, shard=record.shard))
        else:
            records.append(
                Record(record.key, record.content, names.get("class"), names.get("domain"), shard=record.shard)
            )
    left_out.update(_type_of(path) for path in tree.others if not (by_table and path in tabled.files))
    notes = meanings.notes + tabled.notes if by_table else meanings.notes
    part = Files.of(tree.name, records, left_out=left_out, notes=notes, exact_names=not by_table)
    chosen = chosen or tabled.chosen
    return chosen.noted_on(part) if chosen else part


def _choose_split(where: str, images: list[str], options: Options) -> tuple[splits.Chosen | None, dict[str, str]]:
    """The images in the folders named after "#", each with its path as it would be without that folder."""
    if options.named_splits:
        names = layouts.split_names(map(layouts.folder_of, images))
        if names:
            chosen, shortened = splits.choose(where, names, options), {}
            for image in images:
                *folder, name = image.split("/")
                if next((part for part in folder if part in names), None) in chosen.taken:
                    shortened[image] = "/".join([*(part for part in folder if part not in chosen.taken), name])
            return chosen, shortened
    return None, {image: image for image in images}


def _without_annotations(images: list[str], left_out: Counter[str]) -> list[str]:
    """`a_mask.png` is no image of its own where `a.png` lies beside it."""
    stems = {image.rpartition(".")[0] for image in images}
    kept = []
    for image in images:
        if kind := is_annotation(image, stems):
            left_out[kind] += 1
        else:
            kept.append(image)
    return kept


def _buckets(others: Iterable[str]) -> set[str]:
    """img2dataset writes 00000_stats.json and 00000.parquet beside each folder 00000."""
    return {match[1] for path in others if (match := re.fullmatch(r"(\d+)(_stats\.json|\.parquet)", path))}


def label_tables(others: Iterable[str]) -> list[str]:
    on_top = [path for path in others if "/" not in path and not is_metadata(path)]
    return [path for path in on_top if re.search(r"(\.[ct]sv|(label|annotation).*\.txt)$", path.lower())]


def _type_of(path: str) -> str:
    return f".{suffix_of(path)}" if suffix_of(path) else "without extension"


def _walk(folder: Path, prefix: str, ancestors: set[str]) -> Iterator[str]:
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise UserError(f"cannot list {folder}: {error.strerror}.") from None
    for entry in entries:
        if is_litter(entry.name):
            continue
        if entry.is_symlink() and not os.path.exists(entry.path):
            yield prefix + entry.name  # A link to nothing, or to itself, is reported when it is read.
        elif entry.is_dir():
            real = os.path.realpath(entry.path)
            if real not in ancestors:
                yield from _walk(Path(entry.path), f"{prefix}{entry.name}/", ancestors | {real})
        elif entry.is_file():
            yield prefix + entry.name
