"""Keep the secrets in a URL out of everything that is written or printed."""

import re

HIDDEN = "***"
# A signature goes by many names and comes with dates that change when it is renewed, so only these are kept.
_HARMLESS = {
    *("id", "file", "filename", "name", "path", "split", "shard", "part"),
    *("download", "dl", "raw", "export", "alt", "format", "rev", "revision", "version", "versionid", "generation"),
}
# People paste passwords with "/", "#" and "@" unquoted. What follows a colon is one, unless it is a port.
_USER = re.compile(r'(?<=://)(?:[^\s"/:\[]*:(?!\d*(?:[/?#\s"]|$)|\d+[\',])(?:(?!://)[^\s"])*|[^\s"/?#]*)@')
_QUERY = re.compile(r"""(://[^\s"?]*)\?((?:(?:(?!',)[^\s"<>#])*[^\s"<>#'.,:;)\]])?)""")
_FRAGMENT = re.compile(r"""(://[^\s"#]*)#[^\s"<>=]*=[^\s"<>']*""")
_PATH = re.compile(r"""(https?://[^\s"'<>/?#]+)(/[^\s"'<>?#]*[^\s"'<>?#:,;])""")


def cleaned(text: str) -> str:
    """Replace the user, password and signature of every URL in a text by `***`."""
    if "://" not in text:
        return text
    text = _USER.sub(f"{HIDDEN}@", text)
    return _FRAGMENT.sub(rf"\1#{HIDDEN}", _QUERY.sub(_without_signature, text))


def shareable(text: str) -> str:
    """Also without the folders of a web address, of which one may be a token. It can then not be opened again."""
    return _PATH.sub(_without_folders, cleaned(text)) if "://" in text else text


def had_secret(url: str) -> bool:
    """Whether `cleaned` took something from this URL, which can then no longer be opened."""
    return re.search(r"://(\*\*\*@|\S*[?&#]\*\*\*)", url) is not None


def _without_folders(match: re.Match[str]) -> str:
    folders, _, name = match[2].rpartition("/")
    return match[1] + (f"/{HIDDEN}" if folders or "." not in name else "") + (f"/{name}" if "." in name else "")


def _without_signature(match: re.Match[str]) -> str:
    address, query = match.groups()
    is_pattern = "=" not in query and match.string[: match.start()].endswith(("s3", "gs", "hf"))
    if is_pattern or not query:
        return match[0]
    fields = query.split("&")
    kept = [field for field in fields if field.partition("=")[0].lower() in _HARMLESS]
    if kept != fields:
        kept.append(HIDDEN)
    return f"{address}?{'&'.join(kept)}"
