"""Features that have been computed: bytes by key, with a checksum, in one SQLite file of bounded size."""

import hashlib
import os
import sqlite3
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ssltk import console
from ssltk.data.records import Record
from ssltk.errors import UserError

DEFAULT_GB = 4.0
LARGE_FILE_BYTES, SETTLED_SECONDS = 1 << 16, 3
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
        self._learned: dict[bytes, bytes] = {}
        if self.limit:
            with self._surviving():
                self.file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self.file.touch(mode=0o600)  # Features say much about the images.
                lasting = _connect(str(self.file))
                self.database.close()
                self.database, self.temporary = lasting, False

    def close(self) -> None:
        if self._learned:
            self.put({})
        self.database.close()

    def get(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """The entries that exist, and are as they were written."""
        with self._surviving():
            marks = ", ".join("?" * len(keys))
            rows = self.database.execute(f"SELECT key, value FROM entries WHERE key IN ({marks})", keys)
            return {key: x[4:] for key, x in rows if isinstance(x, bytes) and x[:4] == _checksum(key, x[4:])}
        return {}

    def put(self, entries: Mapping[bytes, bytes]) -> None:
        with self._surviving(), self.database:
            rows = ((key, _checksum(key, value) + value) for key, value in (self._learned | dict(entries)).items())
            self._learned = {}
            self.database.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?)", rows)
            while not self.temporary and self._bytes_used() > self.limit and self._drop_oldest_tenth():
                pass

    def digests(self, records: Sequence[Record]) -> list[bytes]:
        """Of their content. A large file that has not been touched is not read."""
        stamps = [_stamp(record) for record in records]
        known = self.get([stamp for stamp in stamps if stamp]) if any(stamps) else {}
        digests = [known.get(stamp) or record.digest() for record, stamp in zip(records, stamps, strict=True)]
        self._learned |= {stamp: x for stamp, x in zip(stamps, digests, strict=True) if stamp and stamp not in known}
        return digests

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


def _checksum(key: bytes, value: bytes) -> bytes:
    return zlib.crc32(value, zlib.crc32(key)).to_bytes(4)


def _stamp(record: Record) -> bytes:
    """What changes whenever a file is written, as in git's index. Empty where reading the file is safer or quicker."""
    if not isinstance(record.content, Path):
        return b""
    try:
        status = record.content.stat()
    except OSError:
        return b""
    # A file that was written a moment ago may be written again within the same tick of the file system's clock.
    if status.st_size < LARGE_FILE_BYTES or time.time() - max(status.st_mtime, status.st_ctime) < SETTLED_SECONDS:
        return b""
    facts = str(record.content.absolute()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return hashlib.sha256(ascii(facts).encode()).digest()[:20]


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
