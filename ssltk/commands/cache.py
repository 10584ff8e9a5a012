"""What the commands remember between calls: bytes by key, in one SQLite file of bounded size."""

import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ssltk import console
from ssltk.errors import UserError

DEFAULT_GB = 4.0
_SCHEMA = """
PRAGMA page_size = 16384; PRAGMA auto_vacuum = FULL; PRAGMA trusted_schema = OFF; PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS entries (key BLOB NOT NULL UNIQUE, value BLOB NOT NULL);
"""


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("SSLTK_CACHE") or os.path.join(home, "ssltk")))


class Cache:
    """The oldest entries make room for new ones. Where the file cannot be used, a temporary one serves this call."""

    def __init__(self) -> None:
        self.file, self.limit = cache_folder() / "features-1.sqlite", _limit()
        self.database, self.temporary = _connect(""), True
        if self.limit:
            with self._surviving():
                self.file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self.file.touch(mode=0o600)  # Features say much about the images.
                lasting = _connect(str(self.file))
                self.database.close()
                self.database, self.temporary = lasting, False

    def close(self) -> None:
        self.database.close()

    def get(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """The entries that exist."""
        with self._surviving():
            marks = ", ".join("?" * len(keys))
            return dict(self.database.execute(f"SELECT key, value FROM entries WHERE key IN ({marks})", keys))
        return {}

    def put(self, entries: Mapping[bytes, bytes]) -> None:
        with self._surviving(), self.database:
            self.database.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?)", entries.items())
            while not self.temporary and self._bytes_used() > self.limit and self._drop_oldest_tenth():
                pass

    def _bytes_used(self) -> int:
        query = "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, "
        return self.database.execute(query + "pragma_page_size").fetchone()[0]

    def _drop_oldest_tenth(self) -> bool:
        last_to_go = "SELECT min(rowid) + (max(rowid) - min(rowid)) / 10 FROM entries"
        return self.database.execute(f"DELETE FROM entries WHERE rowid <= ({last_to_go})").rowcount > 0

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        """A full disk, a read-only home or a damaged file costs only the reuse."""
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            self.database.close()
            self.database, self.temporary = _connect(""), True
            if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
                with suppress(OSError):
                    self.file.unlink()
            problem = getattr(error, "strerror", error)
            console.say("note", f"cannot use the cache {self.file} ({problem}). SSLTK_CACHE=FOLDER names another")


def _connect(file: str) -> sqlite3.Connection:
    """With no name, SQLite makes a private file and removes it afterwards."""
    database = sqlite3.connect(file, timeout=30)
    try:
        database.executescript(_SCHEMA)
    except sqlite3.Error:
        database.close()
        raise
    return database


def _limit() -> float:
    text = os.environ.get("SSLTK_CACHE_GB") or DEFAULT_GB
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise UserError(f"SSLTK_CACHE_GB is '{text}'. Give a number of gigabytes, or 0 to keep no features.")
