"""What a file's name says of it."""

import re
from collections.abc import Container

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", "system volume information", "icon\r"}
_ANNOTATION = re.compile(
    r"(.+)([._-](?:masks?|seg|segm|segmentation|depth|labels?|annotations?|gt|thumb|thumbnail))(?:_\d+)?(\.\w+)",
    re.IGNORECASE,
)


def suffix_of(name: str) -> str:
    stem, _, suffix = name.rpartition(".")
    return suffix.lower() if stem and "/" not in suffix else ""


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def has_litter(path: str) -> bool:
    return any(is_litter(name) for name in path.split("/") if name not in (".", ".."))


def is_tar(name: str) -> bool:
    return name.lower().endswith(TAR_SUFFIXES)


def is_parquet(name: str) -> bool:
    return suffix_of(name) in ("parquet", "pq")


def annotated_stem(path: str) -> str:
    """ "a" for "a_mask.png"."""
    match = _ANNOTATION.fullmatch(path)
    return match[1] if match else path.rpartition(".")[0]


def is_mask(kind: str) -> bool:
    """Of the kinds that `is_annotation` gives."""
    return not kind.startswith(("depth", "thumb"), 1)


def is_annotation(image: str, stems: Container[str]) -> str | None:
    """For the mask or the like of an image whose path without extension is among `stems`, its kind: "_mask.png"."""
    match = _ANNOTATION.fullmatch(image)
    return (match[2] + match[3]).lower() if match and match[1] in stems else None
