"""Find the images in a folder, on disk or in an archive, and label them by their paths or by a table among them."""

import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from ssltk.data import decoder
from ssltk.data.records import Content, Record
from ssltk.data.sources import layouts, mask_paths, numpy_files, splits
from ssltk.data.sources.filenames import is_litter, is_parquet, is_tar, suffix_of
from ssltk.data.sources.indexed import Files
from ssltk.data.sources.parts import Options
from ssltk.data.sources.tables import table_reader
from ssltk.errors import UserError

# Most RAW files are TIFFs that would decode to their thumbnail, and sidecar files are too many to open one by one.
_NEVER_IMAGES = {
    *("raw", "dng", "cr2", "cr3", "nef", "nrw", "arw", "orf", "rw2", "raf", "pef", "srw", "3fr", "iiq"),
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
    prefix: str = ""
    """Its own path from a folder above it, where masks may lie."""
    around: list[str] = field(default_factory=list)
    """Images outside it, by their paths from that folder."""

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
    prefix, around = _masks_around(Path(os.path.abspath(root)))
    tree = replace(tree, prefix=prefix, around=around)
    part = label_tree(tree, options, root.joinpath, lambda path: (root / path).read_bytes())
    if options.layout == "auto" and (unused := label_tables(tree.others)):
        part = part.noting(f"to take labels from {unused[0]}, give that file as the source")
    return replace(part, load=numpy_files.load_image) if of_arrays else part


def label_tree(tree: Tree, options: Options, place: Callable[[str], Path], read: Callable[[str], bytes]) -> Files:
    """`place` gives an image's or a mask's file, and `read` a table's bytes."""
    inside = [tree.prefix + path for path in tree.images]
    pairs = mask_paths.pair([*inside, *tree.around], may_guess="class" not in options.layout)
    if pairs.guessed and options.layout == "auto":
        masks, annotated = pairs.guessed
        raise UserError(
            f"cannot tell whether {masks} in {tree.name} holds the masks of {annotated}, or is a class beside it. "
            'Set the layout (data.layout, --layout) to "flat" for masks, or to "class".'
        )
    images = [path for path in tree.images if tree.prefix + path not in pairs.annotations]
    left_out = pairs.unused(inside)
    chosen, shortened = _choose_split(tree.name, images, options)
    tabled = table_reader.Labelled()
    if options.layout == "auto" or options.split or options.named_splits:
        folders = {folder[:depth] for folder in map(layouts.folder_of, shortened) for depth in range(len(folder) + 1)}
        metadata = [path for path in tree.others if is_metadata(path) and layouts.folder_of(path) in folders]
        table_options = replace(options, named_splits=()) if chosen else options
        tabled = table_reader.read_metadata(tree.name, {path: read(path) for path in metadata}, images, table_options)
    named_masks = {str(row.mask) for row in tabled.rows.values() if row.mask is not None}
    if not chosen and not tabled.chosen:
        splits.refuse_named(tree.name, options)
    passed_over = tabled.in_other_splits | named_masks
    shortened = {image: short for image, short in shortened.items() if image not in passed_over}
    if options.layout == "auto" and options.split:
        layouts.refuse_splits(tree.name, map(layouts.folder_of, shortened.values()))
    if not options.layout_is_given:
        layouts.refuse_bands_apart(tree.name, shortened)
    by_table = tabled.has_labels and options.layout == "auto"
    # Folders say nothing once a table gives the labels: an image that it leaves out has none.
    layout = "flat" if by_table else options.layout
    meanings = layouts.interpret(tree.name, shortened.values(), layout, _buckets(tree.others))
    records = []
    for image, short in shortened.items():
        row, names = tabled.rows.get(image) or Record(image, b""), meanings.names[layouts.folder_of(short)]
        if not by_table:
            domain = row.domain if row.domain and options.layout == "auto" else names.get("domain")
            row = Record(image, b"", names.get("class"), domain, group=row.group, value=row.value, mask=row.mask)
        mask: Content | None = None
        if row.mask is not None:
            mask = place(str(row.mask))
        elif found := pairs.masks.get(tree.prefix + image):
            mask = Path(os.path.normpath(place(posixpath.relpath(f"/{found}", f"/{tree.prefix}"))))
        records.append(replace(row, key=image, content=place(image), mask=mask))
    left_out.update(_type_of(path) for path in tree.others if path not in tabled.files)
    notes = meanings.notes + tabled.notes if options.layout == "auto" and tabled.is_used else meanings.notes
    part = Files.of(tree.name, records, left_out=left_out, notes=notes, exact_names=not by_table)
    if options.layout == "auto" and not any(x.is_annotated for x in records) and _may_have_labels(tree):
        part = part.noting("labels in file names, XML or JSON are not read: write a table of path and label")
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


def _masks_around(root: Path) -> tuple[str, list[str]]:
    """For set/images, set/images/val or set/test/crack, the files in set/masks and the like, by their paths in set."""
    for above in root.parents[:2]:
        top, *rest = root.relative_to(above).parts
        with suppress(OSError, UserError):  # What lies outside the source need not be readable.
            siblings = [entry.name for entry in os.scandir(above) if entry.is_dir()]
            # Asking each about `top` alone first keeps the work linear in the number of folders.
            likely = [name for name in sorted(siblings) if mask_paths.annotated_by(name, [top])]
            folders = ["/".join([x, *rest]) for x in likely if top in mask_paths.annotated_by(x, siblings)]
            files = [path for folder in folders for path in _walk(above / folder, f"{folder}/", set())]
            if images := [path for path in files if suffix_of(path) in decoder.SUFFIXES]:
                return "/".join([top, *rest, ""]), images
    return "", []


def _may_have_labels(tree: Tree) -> bool:
    """As in scratches_12.jpg, or in VOC's and COCO's annotations."""
    starts = {re.sub(r"[\W\d_]+", "", os.path.basename(path).rpartition(".")[0]) for path in tree.images}
    return 1 < len(starts) <= len(tree.images) / 4 or any(suffix_of(x) in ("xml", "json") for x in tree.others)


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
