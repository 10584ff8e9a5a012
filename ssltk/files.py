"""Write files and folders whole or not at all."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ssltk.errors import UserError

Ours = Callable[[Path], bool]
"""Whether an existing path holds a command's own earlier output."""


@contextmanager
def replacing(path: Path, ours: Ours | None = None) -> Iterator[Path]:
    """Yield a hidden path beside `path`. What is written there reaches the disk, and then takes `path`'s place.

    Wherever a user names the path, give `ours`: what is there and is not the command's own is then refused.
    """
    _refuse_others(path, ours)
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        _refuse_others(path, ours)
        _publish(draft, path)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}.") from None
    finally:
        remove(draft)


def check_writable(path: Path, ours: Ours | None = None) -> None:
    """Fail before a long job, not after it."""
    _refuse_others(path, ours)
    folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UserError(f"cannot write {path}: {folder} is not a writable folder.")


def _refuse_others(path: Path, ours: Ours | None) -> None:
    if ours and os.path.lexists(path) and not (path.exists() and ours(path)):
        raise UserError(f"{path} exists, and this command did not write it. Name another, or move it away.")


def _publish(draft: Path, path: Path) -> None:
    for part in [*draft.rglob("*"), draft]:
        _flush(part)
    if draft.is_dir():
        remove(path)
    draft.replace(path)
    _flush(path.parent)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="replace")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def read_json(path: Path, newest_format: int) -> dict[str, Any]:
    """Read one of ssltk's own versioned files."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {error}.") from None
    if content.get("format", 1) > newest_format:
        raise UserError(f"{path} has format {content['format']}, which a newer ssltk wrote. Upgrade ssltk.")
    return content


def _flush(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
