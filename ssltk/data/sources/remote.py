"""Open a shard's bytes, wherever it is. No name ever starts a program."""

import io
import time
from typing import IO, Any

import fsspec

from ssltk.errors import UserError

EXTRAS = {"http": "", "https": "", "s3": "s3", "gs": "gs"}
ATTEMPTS = 6
FIRST_PAUSE_SECONDS = 0.25
STALL_SECONDS = 60


def is_url(location: str) -> bool:
    return "://" in location


def filesystem(url: str) -> Any:
    scheme = url.partition("://")[0]
    if scheme not in EXTRAS:
        raise UserError(f"cannot read {url}: the URL must start with one of {', '.join(f'{x}://' for x in EXTRAS)}.")
    try:
        if scheme.startswith("http"):
            from aiohttp import ClientTimeout

            # aiohttp's default ends any transfer after five minutes, and training may take longer over a shard.
            timeout = ClientTimeout(total=None, sock_connect=STALL_SECONDS, sock_read=STALL_SECONDS)
            return fsspec.filesystem(scheme, client_kwargs={"timeout": timeout, "trust_env": True})
        return fsspec.filesystem(scheme)
    except ImportError:
        raise UserError(f"reading {scheme}:// needs the extra ssltk[{EXTRAS[scheme]}].") from None


def open_bytes(location: str) -> IO[bytes]:
    if is_url(location):
        return io.BufferedReader(_Resuming(location), 1 << 16)
    try:
        return open(location, "rb")
    except OSError as error:
        raise UserError(f"cannot read {location}: {error.strerror}.") from None


class _Resuming(io.RawIOBase):
    """A download that carries on from the same byte after its connection drops."""

    def __init__(self, url: str) -> None:
        self.stream: Any = None
        self.url, self.offset, self.filesystem = url, 0, filesystem(url)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        for attempt in range(ATTEMPTS):
            try:
                self.stream = self.stream or self._connect()
                chunk = self.stream.read(len(buffer))
            except Exception as error:  # Each of fsspec's back ends has its own family of errors.
                self._disconnect()
                cause = error.__cause__ or error
                if _is_final(cause) or attempt == ATTEMPTS - 1:
                    raise UserError(f"cannot read {self.url}: {type(cause).__name__}: {cause}") from None
                time.sleep(FIRST_PAUSE_SECONDS * 2**attempt)
            else:
                break
        buffer[: len(chunk)] = chunk
        self.offset += len(chunk)
        return len(chunk)

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _connect(self) -> Any:
        if not self.url.startswith("http"):
            stream = self.filesystem.open(self.url, "rb")
            stream.seek(self.offset)
            return stream
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={self.offset}-"} if self.offset else {})
        # A size spares fsspec a request that asks for it, and a stream never uses it.
        stream = self.filesystem.open(self.url, "rb", block_size=0, size=1, headers=headers)
        unwanted = 0 if stream.r.status == 206 else self.offset
        while unwanted:
            if not (chunk := stream.read(min(unwanted, 1 << 20))):
                raise ConnectionError("the file is shorter than before")
            unwanted -= len(chunk)
        return stream

    def _disconnect(self) -> None:
        stream, self.stream = self.stream, None
        if stream is not None:
            stream.close()


def _is_final(error: BaseException) -> bool:
    return isinstance(error, FileNotFoundError | PermissionError) or getattr(error, "status", 0) in (400, 401, 403, 410)
