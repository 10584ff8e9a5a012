"""Open a file's bytes, wherever it is. No name ever starts a program, and no message holds a secret."""

import atexit
import io
import os
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any
from urllib.parse import quote

import fsspec

from ssltk import console, urls
from ssltk.data.sources.retries import Absent, anonymous, retrying
from ssltk.errors import UserError

EXTRAS = {"http": "", "https": "", "hf": "", "s3": "s3", "gs": "gs"}
STALL_SECONDS = 30
_CHUNK_BYTES = 1 << 20
_on_disk: dict[object, str] = {}


def is_url(location: str) -> bool:
    return "://" in location


def is_http(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def split_query(location: str) -> tuple[str, str]:
    """The path, and the query with its "?". Only HTTP has one: elsewhere "?" is part of a name."""
    path, mark, query = location.partition("?") if is_http(location) else (location, "", "")
    return path, mark + query


def name_of(location: str) -> str:
    return os.path.basename(split_query(location)[0])


def filesystem(url: str) -> Any:
    scheme = url.partition("://")[0]
    if scheme not in EXTRAS:
        schemes = ", ".join(f"{name}://" for name in EXTRAS)
        raise UserError(f"cannot read {urls.cleaned(url)}: the URL must start with one of {schemes}.")
    if urls.had_secret(url):
        raise UserError(
            f"{urls.cleaned(url)} was saved without its password or signature. "
            "Give the whole URL again on the command line, as in data.train=URL."
        )
    try:
        if is_http(url):
            from aiohttp import ClientTimeout

            # aiohttp's default ends any transfer after five minutes, and training may take longer over a shard.
            timeout = ClientTimeout(total=None, sock_connect=STALL_SECONDS, sock_read=STALL_SECONDS)
            # Unless it is told that a URL is `encoded`, it rewrites the escapes, which breaks a signature.
            return fsspec.filesystem(scheme, encoded=True, client_kwargs={"timeout": timeout, "trust_env": True})
        return fsspec.filesystem(scheme, anon=True) if scheme in anonymous else fsspec.filesystem(scheme)
    except ImportError:
        raise UserError(f"reading {scheme}:// needs the extra ssltk[{EXTRAS[scheme]}].") from None


def open_bytes(location: str) -> io.BufferedReader:
    if is_url(location):
        return io.BufferedReader(_Download(location), 1 << 16)
    try:
        return open(location, "rb")
    except OSError as error:
        raise Absent(f"cannot read {location}: {error.strerror}.") from None


def on_disk(location: str) -> str:
    """For a file that is read in any order. One at a URL is fetched once, and kept until the program ends."""
    if not is_url(location):
        return location
    with _Download(location) as download:
        identity = location, download.size(), download.version
        if identity not in _on_disk:
            folder = tempfile.mkdtemp(prefix="ssltk-")
            atexit.register(shutil.rmtree, folder, ignore_errors=True)
            megabytes = download.total and download.total >> 20
            try:
                with open(f"{folder}/copy", "wb") as file, console.progress("MiB fetched", megabytes) as advance:
                    for chunk in iter(partial(io.BufferedReader(download).read, _CHUNK_BYTES), b""):
                        advance(file.write(chunk) >> 20)
            except OSError as error:
                problem = f"cannot fetch {urls.cleaned(location)} into {folder}: {error.strerror}"
                raise UserError(f"{problem}. TMPDIR names another folder.") from None
            _on_disk[identity] = file.name
    return _on_disk[identity]


def size_of(location: str) -> int | None:
    """None where a server does not say, or where it is no file."""
    if not is_url(location):
        return os.path.getsize(location) if os.path.isfile(location) else None
    with _Download(location) as download:
        return download.size()


def sizes_of(locations: Sequence[str]) -> list[int | None]:
    pool = ThreadPoolExecutor(8)
    try:
        return list(pool.map(size_of, locations)) if locations[1:] else list(map(size_of, locations))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def canonical(url: str) -> str:
    """A folder's URL as a listing spells it."""
    return f"{url.partition('://')[0]}://{filesystem(url)._strip_protocol(url).rstrip('/')}"


def list_files(url: str, pattern: bool) -> dict[str, int | None]:
    """The URL and the size of each file that matches a pattern, or that lies under a folder."""
    scheme = url.partition("://")[0]
    found = retrying(url, lambda: getattr(filesystem(url), "glob" if pattern else "find")(url, detail=True))
    return {f"{scheme}://{name}": found[name].get("size") for name in sorted(found) if found[name]["type"] == "file"}


class _Download(io.RawIOBase):
    """A download that carries on from the same byte after its connection drops, unless the file has changed."""

    def __init__(self, url: str) -> None:
        self.stream: Any = None
        self.url = url
        self.offset = self.stream_offset = 0
        self.total: int | None = None
        self.version: str | None = None
        """Its ETag or, failing that, its date."""
        self.ignores_ranges = False

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def size(self) -> int | None:
        if self.total is None:
            retrying(self.url, self._connect, self._disconnect)
        return self.total

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END and self.size() is None:
            raise UserError(f"cannot read {urls.cleaned(self.url)}: the server does not give its size. Download it.")
        self.offset = offset + (0, self.offset, self.total or 0)[whence]
        return self.offset

    def readinto(self, buffer: Any) -> int:
        if self.total is not None and self.offset >= self.total:
            return 0
        chunk = retrying(self.url, lambda: self._read(len(buffer)), self._disconnect)
        buffer[: len(chunk)] = chunk
        self.offset = self.stream_offset = self.offset + len(chunk)
        return len(chunk)

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _read(self, count: int) -> bytes:
        ahead = self.offset - self.stream_offset
        if self.stream is None or ahead < 0 or (ahead > _CHUNK_BYTES and not self.ignores_ranges):
            self._connect()
        while self.stream_offset < self.offset:  # A short way ahead, or a server that ignores ranges.
            if not (skipped := self.stream.read(min(self.offset - self.stream_offset, _CHUNK_BYTES))):
                raise ConnectionError("the file is shorter than before")
            self.stream_offset += len(skipped)
        chunk: bytes = self.stream.read(count)
        if not chunk and self.offset < (self.total or 0):
            raise ConnectionError("the connection was closed early")
        return chunk

    def _connect(self) -> None:
        self._disconnect()
        total, version = self._open_http() if is_http(self.url) else self._open_object()
        if any(None not in pair and pair[0] != pair[1] for pair in ((total, self.total), (version, self.version))):
            raise UserError(f"{urls.cleaned(self.url)} was replaced while it was being read. Start again.")
        self.total, self.version = total if self.total is None else self.total, self.version or version

    def _open_http(self) -> tuple[int | None, str | None]:
        headers = {"Accept-Encoding": "identity"}
        if self.offset:
            headers["Range"] = f"bytes={self.offset}-"
            if self.version and not self.version.startswith("W/"):  # A weak ETag never matches.
                headers["If-Range"] = self.version
        address = quote(self.url, safe="%/:?#[]@!$&'()*+,;=")
        # A size spares fsspec a request that asks for it, and a stream never uses it.
        self.stream = filesystem(self.url).open(address, "rb", block_size=0, size=1, headers=headers)
        response = self.stream.r
        self.stream_offset = self.offset if response.status == 206 else 0
        self.ignores_ranges = self.stream_offset != self.offset
        stated = response.headers.get("Content-Range", "").rpartition("/")[2]
        is_whole = response.status != 206 and "Content-Encoding" not in response.headers
        total = response.content_length if is_whole else int(stated) if stated.isdecimal() else None
        return total, response.headers.get("ETag") or response.headers.get("Last-Modified")

    def _open_object(self) -> tuple[int | None, str | None]:
        files = filesystem(self.url)
        self.stream = files.open(_at_one_commit(files, self.url) if self.url.startswith("hf://") else self.url, "rb")
        self.stream.seek(self.offset)
        self.stream_offset, facts = self.offset, self.stream.details
        return self.stream.size, facts.get("ETag") or facts.get("etag")

    def _disconnect(self) -> None:
        stream, self.stream = self.stream, None
        if stream is not None:
            stream.close()


def _at_one_commit(files: Any, url: str) -> str:
    """The Hub is read a block at a time, and a branch may move between two of them."""
    path = files.resolve_path(url)
    if getattr(path, "repo_type", None) != "dataset":
        return url
    commit = _commit(files, path.repo_id, path.revision)
    return f"hf://datasets/{path.repo_id}@{commit}/{path.path_in_repo}" if commit else url


@cache
def _commit(files: Any, name: str, revision: str) -> str | None:
    from huggingface_hub import HfApi

    return HfApi(files.endpoint, files.token).dataset_info(name, revision=revision).sha
