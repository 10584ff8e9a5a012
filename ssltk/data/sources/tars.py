"""Walk through a tar file, compressed or not, on disk or at a URL."""

import bz2
import gzip
import io
import lzma
import os
import tarfile
import zlib
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from typing import IO, Any, NamedTuple

from ssltk import urls
from ssltk.data import decoder
from ssltk.data.sources import remote
from ssltk.data.sources.filenames import has_litter, is_tar
from ssltk.errors import UserError

# tarfile's own streaming stops after the first member of a gzip file, and `pigz` and `cat` make several.
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {b"\x1f\x8b": gzip.open, b"BZh9": bz2.open, b"\xfd7zXZ": lzma.open}
KINDS = "an image folder, a label table, tar shards, a zip, Parquet or NumPy arrays"


class Member(NamedTuple):
    name: str
    content: bytes
    """Empty unless it was wanted."""
    offset: int | None
    """Where it lies in a file on disk that is not compressed."""
    size: int


def members(location: str, wanted: Callable[[str], bool]) -> Generator[Member, None, None]:
    name, started = urls.cleaned(location), False
    try:
        with remote.open_bytes(location) as file:
            stream = _decompressed(file)
            in_place = stream is file and not remote.is_url(location)
            with tarfile.open(fileobj=stream, mode="r:", tarinfo=_Header) as archive:
                while member := archive.next():
                    started = True
                    archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
                    path = member.name.removeprefix("./")
                    if member.isdir() or has_litter(path):
                        continue
                    content = _content(archive, member) if member.isfile() and wanted(path) else b""
                    offset = member.offset_data if in_place and not member.issparse() else None
                    yield Member(path, content, offset, member.size)
    except _TooLarge as error:
        raise UserError(f"{name}: {error} is over the limit of {decoder.MAX_BYTES >> 30} GiB.") from None
    except (tarfile.TarError, EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        reason = str(error).splitlines()[0].rstrip(":")
        if not started and not is_tar(remote.name_of(location)):
            raise UserError(f"{name} is of no kind that ssltk reads. Give {KINDS}.") from None
        if not started and "truncated" not in reason and "empty" not in reason and not isinstance(error, EOFError):
            raise UserError(f"{name} is no tar file, although it is named like one ({reason}).") from None
        raise UserError(f"{name} is cut short or damaged ({reason}). Copy it again.") from None


def _content(archive: Any, member: tarfile.TarInfo) -> bytes:
    """`extractfile` costs as much as parsing the header, and only a sparse member needs it."""
    content: bytes = archive.extractfile(member).read() if member.issparse() else archive.fileobj.read(member.size)
    if len(content) < member.size:
        raise tarfile.ReadError("unexpected end of data")
    return content


def last_name(location: str) -> str:
    """The name of the last member of a plain tar on disk, if that member is small."""
    if remote.is_url(location):
        return ""
    with remote.open_bytes(location) as file:
        file.seek(max(file.seek(0, os.SEEK_END) // tarfile.BLOCKSIZE - 32, 0) * tarfile.BLOCKSIZE)
        blocks = list(iter(partial(file.read, tarfile.BLOCKSIZE), b""))
    for block in reversed(blocks):
        with suppress(tarfile.HeaderError):
            return tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape").name
    return ""


def _decompressed(file: io.BufferedReader) -> IO[bytes]:
    start = file.read(6)
    file.seek(0)
    return next((wrap(file) for magic, wrap in _DECOMPRESSORS.items() if start.startswith(magic)), file)


class _TooLarge(Exception):
    pass


class _Header(tarfile.TarInfo):
    """tarfile takes a missing or damaged header for the end of the archive. Here only the end marker is."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            header = super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(f"{error} at byte {archive.offset}") from None
        header._refuse_too_large()
        return header

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        self._refuse_too_large()  # tarfile reads a long name or an extended header whole, before it returns.
        return super()._proc_member(archive)  # type: ignore[misc]

    def _refuse_too_large(self) -> None:
        if self.size > decoder.MAX_BYTES:
            raise _TooLarge(self.name)
