"""The libraries that only some formats need."""

from collections.abc import Iterable
from importlib import import_module
from typing import Any

from ssltk.errors import UserError

_MODULES = {"heic": "pillow_heif", "dicom": "pydicom"}
BY_SUFFIX = {"heic": "heic", "heif": "heic", "hif": "heic", "dcm": "dicom", "dicom": "dicom"}


def library(extra: str) -> Any:
    try:
        return import_module(_MODULES[extra])
    except ImportError:
        raise UserError(f'reading {extra.upper()} files needs an extra: pip install "ssltk[{extra}]".') from None


def require(suffixes: Iterable[str]) -> None:
    """So that a run stops before its first step, and not at the first such file."""
    for suffix in sorted(BY_SUFFIX.keys() & suffixes):
        library(BY_SUFFIX[suffix])
