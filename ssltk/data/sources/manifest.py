"""The manifest that `ssltk pack` writes beside its shards, so that nobody has to read them to count them."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ssltk import files
from ssltk.data.records import Counts, in_order
from ssltk.data.sources.shards import Shard
from ssltk.errors import UserError

NAME = "manifest.json"
FORMAT = 1


def write_manifest(folder: Path, shards: Sequence[Shard]) -> None:
    censuses = [shard.stored or Counts() for shard in shards]
    entries = [
        {"name": Path(shard.location).name, "bytes": shard.size, **_as_json(census)}
        for shard, census in zip(shards, censuses, strict=True)
    ]
    files.write_json(folder / NAME, {"ssltk_shards": FORMAT, **_as_json(sum(censuses, Counts())), "shards": entries})


def parse_manifest(content: bytes, folder: str) -> dict[str, Shard]:
    """The shards that a manifest lists, by name. Another tool's manifest lists none."""
    if b'"ssltk_shards"' not in content:
        return {}
    try:
        manifest = json.loads(content)
        if manifest["ssltk_shards"] > FORMAT:
            raise UserError(f"{folder}/{NAME} has format {manifest['ssltk_shards']}, which needs a newer ssltk.")
        return {
            entry["name"]: Shard(
                location=f"{folder}/{entry['name']}",
                length=entry["count"],
                stored=Counts(
                    entry["count"],
                    Counter(entry["classes"]),
                    Counter(entry["domains"]),
                    min(entry["count"], sum(entry["classes"].values())),
                ),
                size=entry["bytes"],
                shuffled=True,
            )
            for entry in manifest["shards"]
        }
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder}/{NAME} is damaged ({error!r}). Delete it to read the shards without it.") from None


def _as_json(census: Counts) -> dict[str, object]:
    return {
        "count": census.images,
        "classes": {name: census.classes[name] for name in in_order(census.classes)},
        "domains": {name: census.domains[name] for name in in_order(census.domains)},
    }
