"""Open a file's bytes, wherever it is. No name ever starts a program, and no message holds a secret."""

import io
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from email.utils import mktime_tz, parsedate_tz
from typing import Any, TypeVar
from urllib.parse import quote

import fsspec

from ssltk import urls
from ssltk.errors import UserError

EXTRAS = {"http": "", "https": "", "hf": "", "s3": "s3", "gs": "gs"}
ATTEMPTS = 6
FIRST_PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 300
STALL_SECONDS = 30
_CHUNK_BYTES = 1 << 20
Result = TypeVar("Result")


class Absent(UserError):
    """There is no such file, or none for this user. Asking again would not help."""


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
        return fsspec.filesystem(scheme)
    except ImportError:
        raise UserError(f"reading {scheme}:// needs the extra ssltk[{EXTRAS[scheme]}].") from None


def open_bytes(location: str) -> io.BufferedReader:
    if is_url(location):
        return io.BufferedReader(_Download(location), 1 << 16)
    try:
        return open(location, "rb")
    except OSError as error:
        raise Absent(f"cannot read {location}: {error.strerror}.") from None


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
    files, scheme = filesystem(url), url.partition("://")[0]
    found = _retrying(url, lambda: (files.glob if pattern else files.find)(url, detail=True))
    return {f"{scheme}://{name}": found[name].get("size") for name in sorted(found) if found[name]["type"] == "file"}


class _Download(io.RawIOBase):
    """A download that carries on from the same byte after its connection drops."""

    def __init__(self, url: str) -> None:
        self.stream: Any = None
        self.url, self.filesystem = url, filesystem(url)
        self.offset = self.stream_offset = 0
        self.total: int | None = None
        self.ignores_ranges = False

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def size(self) -> int | None:
        if self.total is None:
            _retrying(self.url, self._connect, self._disconnect)
        return self.total

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END and self.size() is None:
            raise UserError(f"cannot read {urls.cleaned(self.url)}: the server does not give its size. Download it.")
        self.offset = offset + (0, self.offset, self.total or 0)[whence]
        return self.offset

    def readinto(self, buffer: Any) -> int:
        if self.total is not None and self.offset >= self.total:
            return 0
        chunk = _retrying(self.url, lambda: self._read(len(buffer)), self._disconnect)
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
        if is_http(self.url):
            headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={self.offset}-"} if self.offset else {})
            address = quote(self.url, safe="%/:?#[]@!$&'()*+,;=")
            # A size spares fsspec a request that asks for it, and a stream never uses it.
            self.stream = self.filesystem.open(address, "rb", block_size=0, size=1, headers=headers)
            response = self.stream.r
            self.stream_offset = self.offset if response.status == 206 else 0
            self.ignores_ranges = self.stream_offset != self.offset
            is_whole = response.status != 206 and "Content-Encoding" not in response.headers
            total = response.content_length if is_whole else None
        else:
            self.stream = self.filesystem.open(self.url, "rb")
            self.stream.seek(self.offset)
            self.stream_offset, total = self.offset, self.stream.size
        self.total = total if self.total is None else self.total

    def _disconnect(self) -> None:
        stream, self.stream = self.stream, None
        if stream is not None:
            stream.close()


def _retrying(url: str, request: Callable[[], Result], recover: Callable[[], None] = lambda: None) -> Result:
    attempt = 0
    while True:
        try:
            return request()
        except Exception as error:  # Each of fsspec's back ends has its own family of errors.
            recover()
            cause = error.__cause__ or error
            response = getattr(cause, "response", cause)
            status = getattr(response, "status", None) or getattr(response, "status_code", None)
            reason = str(cause).replace(url, urls.cleaned(url))
            message = urls.cleaned(f"cannot read {urls.cleaned(url)}: {type(cause).__name__}: {reason}")
            if isinstance(cause, FileNotFoundError | PermissionError) or status in (400, 401, 403, 404, 410):
                raise Absent(message) from None
            pause = max(FIRST_PAUSE_SECONDS * 2**attempt, _retry_after(getattr(response, "headers", None) or {}))
            attempt += 1
            if pause > LONGEST_PAUSE_SECONDS:
                raise UserError(f"{message}. The server asks for a wait of {pause:,.0f} s. Try again then.") from None
            if attempt == ATTEMPTS:
                raise UserError(message) from None
        time.sleep(pause)


def _retry_after(headers: Any) -> float:
    """The header gives either seconds or a date."""
    value = headers.get("Retry-After", "").strip()
    if value.isdecimal():
        return float(value)
    date = parsedate_tz(value)
    return mktime_tz(date) - time.time() if date else 0
