"""Find the images in a folder, and read classes and domains from their paths."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from ssltk.data import decoding
from ssltk.data.records import Record, clean_name
from ssltk.errors import UserError

SHARD_SUFFIXES = (".tar", ".tar.gz", ".tgz")
_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", "system volume information", "icon\r"}
# Most RAW files are TIFFs that would decode to their thumbnail, and sidecar files are too many to open one by one.
_NEVER_IMAGES = {
    *("heic", "heif", "raw", "dng", "cr2", "cr3", "nef", "nrw", "arw", "orf", "rw2", "raf", "pef", "srw", "3fr", "iiq"),
    *("txt", "json", "xml", "xmp", "csv", "cls"),
}
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


@dataclass
class Listing:
    """A folder's files, as paths relative to it."""

    images: list[str] = field(default_factory=list)
    shards: list[str] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1][1:].lower()


def list_folder(root: Path) -> Listing:
    listing = Listing()
    for relative in _walk(root, "", {root.resolve()}):
        suffix = suffix_of(relative)
        if relative.lower().endswith(SHARD_SUFFIXES):
            listing.shards.append(relative)
        elif suffix in decoding.SUFFIXES or (suffix not in _NEVER_IMAGES and decoding.size_of(root / relative)):
            listing.images.append(relative)
        else:
            listing.left_out[f".{suffix}" if suffix else "without extension"] += 1
    return listing


def label_by_path(root: Path, images: Sequence[str], layout: str) -> list[Record]:
    """Each folder level means what `layout` says. Deeper levels mean nothing, and a missing level gives no name."""
    levels = (_infer_layout(root, images) if layout == "auto" else layout).split("/")
    records = []
    for image in images:
        names = dict(zip(levels, map(clean_name, image.split("/")[:-1]), strict=False))
        records.append(Record(image, root / image, label=names.get("class"), domain=names.get("domain")))
    return records


def _infer_layout(root: Path, images: Sequence[str]) -> str:
    examples = {image.count("/"): image for image in images if "/" in image}
    tops = {PurePosixPath(image).parts[0] for image in images if "/" in image}
    if len(tops) > 1 and {top.lower() for top in tops} <= _SPLITS:
        raise UserError(
            f"{root} holds the splits {', '.join(sorted(tops))}. Name one of them, or set the layout "
            '(data.layout, --layout) to "flat" to use them all without labels.'
        )
    if len(examples) > 1 or max(examples, default=0) > 2:
        raise UserError(
            f"cannot tell what the folders in {root} mean, as in {' and '.join(list(examples.values())[:2])}. Set the "
            'layout (data.layout, --layout) to "flat" for no labels, or to "class", "domain", "domain/class" or '
            '"class/domain" for the top levels.'
        )
    return ("flat", "class", "domain/class")[max(examples, default=0)]


def _walk(folder: Path, prefix: str, ancestors: set[Path]) -> Iterator[str]:
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise UserError(f"cannot list {folder}: {error.strerror}.") from None
    for entry in entries:
        if is_litter(entry.name):
            continue
        if entry.is_dir():
            real = Path(entry.path).resolve()
            if real not in ancestors:
                yield from _walk(Path(entry.path), f"{prefix}{entry.name}/", ancestors | {real})
        elif entry.is_file() or not os.path.exists(entry.path):  # A broken link is reported when it is read.
            yield prefix + entry.name
