"""Check where a command is asked to write, before it does any work."""

import os
from pathlib import Path

from ssltk import files
from ssltk.errors import UserError


def checked_output(out: str | os.PathLike[str], suffix: str, ours: files.Ours) -> Path:
    file = Path(out)
    if file.suffix.lower() != suffix or os.path.isdir(file):
        raise UserError(f"cannot write {file}: give a file whose name ends in {suffix}.")
    files.check_writable(file, ours)
    return file
