"""Ask a server again after a failure, for as long as that could help."""

import re
import time
from collections.abc import Callable
from email.utils import mktime_tz, parsedate_tz
from typing import Any, TypeVar

from ssltk import console, urls
from ssltk.errors import UserError

ATTEMPTS = 6
FIRST_PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 300
_LOGIN = ". If the set is gated or private, ask for access on its page, and log in with `hf auth login`."
Result = TypeVar("Result")
anonymous: set[str] = set()
"""The schemes for which this machine has turned out to have no credentials. A public bucket needs none."""


class Absent(UserError):
    """There is no such file, or none for this user. Asking again would not help."""


def retrying(url: str, request: Callable[[], Result], recover: Callable[[], None] = lambda: None) -> Result:
    attempt, scheme = 0, url.partition("://")[0]
    while True:
        try:
            return request()
        except UserError:
            raise
        except Exception as error:  # Each of fsspec's back ends has its own family of errors.
            recover()
            cause = error if hasattr(error, "response") else error.__cause__ or error
            if type(cause).__name__ == "NoCredentialsError" and scheme not in anonymous:
                anonymous.add(scheme)
                continue
            response = getattr(cause, "response", cause)
            status = getattr(response, "status", None) or getattr(response, "status_code", None)
            reason = str(cause).replace(url, urls.cleaned(url))
            message = urls.cleaned(f"cannot read {urls.cleaned(url)}: {type(cause).__name__}: {reason}")
            if scheme == "hf" and (status in (401, 403) or type(cause).__name__ == "RepositoryNotFoundError"):
                raise Absent(f"cannot read {urls.cleaned(url)}: {type(cause).__name__}{_LOGIN}") from None
            if isinstance(error, PermissionError) and scheme in anonymous:
                raise Absent(f"{message}. It is not public, and no credentials for it were found.") from None
            told = error if scheme == "s3" else cause  # s3fs translates botocore's errors.
            if isinstance(told, FileNotFoundError | PermissionError) or status in (400, 401, 403, 404, 410):
                raise Absent(message) from None
            pause = max(FIRST_PAUSE_SECONDS * 2**attempt, _wait_asked(status, getattr(response, "headers", None) or {}))
            attempt += 1
            if pause > LONGEST_PAUSE_SECONDS:
                raise UserError(f"{message}. The server asks for a wait of {pause:,.0f} s. Try again then.") from None
            if attempt == ATTEMPTS:
                raise UserError(message) from None
        if pause >= 10:
            console.say("waiting", f"{pause:.0f} s, as the server of {urls.cleaned(url)} asks")
        time.sleep(pause)


def _wait_asked(status: int | None, headers: Any) -> float:
    """`Retry-After` gives either seconds or a date. The Hub sends `RateLimit`, with the seconds until its reset."""
    value = headers.get("Retry-After", "").strip()
    if value.isdecimal():
        return float(value)
    if date := parsedate_tz(value):
        return mktime_tz(date) - time.time()
    reset = re.search(r"\bt=(\d+)", headers.get("RateLimit", ""))
    return float(reset[1]) if reset and status == 429 else 0
