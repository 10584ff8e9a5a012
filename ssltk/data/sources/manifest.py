"""The index beside a set's shards, so that nobody has to read them to count them: ssltk's own, or timm's."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ssltk import files, urls
from ssltk.data.records import Counts, in_order
from ssltk.data.sources import remote
from ssltk.data.sources.parts import Part
from ssltk.data.sources.retries import Absent
from ssltk.errors import UserError

NAME = "manifest.json"
TIMM_NAME = "_info.json"
NAMES = (NAME, TIMM_NAME)
FORMAT = 1
_RARER = ("values", "masks")


@dataclass(frozen=True)
class Entry:
    """What is known of one shard. timm gives its length and its split, and ssltk the rest."""

    length: int | None = None
    counts: Counts | None = None
    size: int | None = None
    split: str | None = None
    minus_one_is_class: bool = False
    exact_names: bool = False


def write_manifest(folder: Path, shards: Sequence[Part]) -> None:
    counts = [shard.stored or Counts() for shard in shards]
    entries = [
        {"name": Path(shard.location).name, "bytes": shard.size, **_as_json(each)}
        for shard, each in zip(shards, counts, strict=True)
    ]
    # Packing has settled what each name means: where -1 meant no label, it has dropped it.
    facts = {"ssltk_shards": FORMAT, "minus_one": "class", "spelling": "exact", **_as_json(Counts.total(counts))}
    files.write_json(folder / NAME, {**facts, "shards": entries})


def read_index(folder: str, query: str = "") -> dict[str, Entry]:
    """The shards that a folder's index lists, by name. Another tool's manifest lists none."""
    for name, mark, parse in ((NAME, b'"ssltk_shards"', _parse_own), (TIMM_NAME, b'"shard_lengths"', _parse_timm)):
        location = f"{folder or '.'}/{name}"
        content = _read(location, query)
        if mark in content:
            try:
                return parse(json.loads(content), urls.cleaned(location))
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise UserError(
                    f"{urls.cleaned(location)} is damaged ({error!r}). Delete it to read the shards without it."
                ) from None
    return {}


def _read(location: str, query: str) -> bytes:
    """A server's failure is an error: taking it for "there is none" would change the set's fingerprint."""
    # A token may hold for a whole folder. A signature holds for one file, whose neighbours may be public.
    for candidate in dict.fromkeys([location + query, location]):
        try:
            with remote.open_bytes(candidate) as file:
                start = file.read(1 << 10)
                # Some servers answer every name with the same file.
                return start + file.read() if start.lstrip(b"\xef\xbb\xbf \t\r\n")[:1] == b"{" else b""
        except Absent:
            continue
    return b""


def _parse_own(manifest: dict, name: str) -> dict[str, Entry]:
    if manifest["ssltk_shards"] > FORMAT:
        raise UserError(f"{name} has format {manifest['ssltk_shards']}, which needs a newer ssltk.")
    found = {}
    for entry in manifest["shards"]:
        count, classes = entry["count"], Counter(entry["classes"])
        labelled = entry.get("labelled", min(count, classes.total()))
        counts = Counts(count, classes, Counter(entry["domains"]), labelled, *(entry.get(x, 0) for x in _RARER))
        is_class = "-1" in classes and manifest.get("minus_one") == "class"
        exact = manifest.get("spelling") == "exact"
        found[entry["name"]] = Entry(count, counts, entry["bytes"], minus_one_is_class=is_class, exact_names=exact)
    return found


def _parse_timm(info: dict, name: str) -> dict[str, Entry]:
    found = {}
    for split, facts in info["splits"].items():
        for file, length in zip(facts["filenames"], facts["shard_lengths"], strict=True):
            if os.path.isabs(file) or remote.is_url(file) or ".." in file.replace("\\", "/").split("/"):
                raise UserError(f"{name} names {urls.cleaned(file)}, which is outside its folder.")
            found[file] = Entry(int(length), split=split)
    return found


def _as_json(counts: Counts) -> dict[str, object]:
    return {
        "count": counts.images,
        "labelled": counts.labelled,
        "classes": {name: counts.classes[name] for name in in_order(counts.classes)},
        "domains": {name: counts.domains[name] for name in in_order(counts.domains)},
        **{kind: getattr(counts, kind) for kind in _RARER if getattr(counts, kind)},
    }
