"""The one rule for a command's output: it replaces only what the same command wrote, and nobody has changed since."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ssltk import files
from ssltk.errors import UserError

RECEIPTS, FORMAT = ".ssltk", 1


@dataclass(frozen=True)
class Output:
    """A file or a folder. Its digest is kept in a hidden folder beside it, and so moves with the folder it lies in."""

    path: Path
    command: str

    @classmethod
    def checked(cls, out: str | os.PathLike[str], suffix: str | None, command: str) -> Self:
        """Refuse before any work is done. Without a suffix, it is a folder."""
        output = cls(Path(out), command)
        if suffix and (output.path.suffix.lower() != suffix or os.path.isdir(out)):
            raise UserError(f"cannot write {output.path}: give a file whose name ends in {suffix}.")
        files.check_writable(output.path, output._is_ours)
        return output

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield the path of a draft, which then takes the output's place whole."""
        with files.replacing(self.path, self._is_ours) as draft:
            yield draft
            # The old digest stays, in case the command is stopped before the draft is in place.
            digests = [_digest(path) for path in (draft, self.path) if path.exists() and self._may_note(path, draft)]
            files.write_json(self._receipt, {"format": FORMAT, "command": self.command, "sha256": digests})

    def write_text(self, text: str) -> None:
        with self.writing() as draft:
            draft.write_text(text, encoding="utf-8", errors="replace")

    @property
    def _receipt(self) -> Path:
        return self.path.parent / RECEIPTS / f"{self.path.name}.json"

    def _may_note(self, path: Path, draft: Path) -> bool:
        return path == draft or self._is_ours(path)

    def _is_ours(self, path: Path) -> bool:
        if path.is_dir() and not any(path.iterdir()):
            return True
        receipt = files.read_json(self._receipt, FORMAT) if self._receipt.is_file() else {}
        if receipt.get("command") != self.command:
            return False
        if _digest(path) not in receipt["sha256"]:
            raise UserError(f"{path} has been edited since it was written. Name another, or move it away.")
        return True


def _digest(path: Path) -> str:
    if path.is_dir():
        return hashlib.sha256(ascii([(x.name, _digest(x)) for x in sorted(path.iterdir())]).encode()).hexdigest()
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
