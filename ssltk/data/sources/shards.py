"""Read WebDataset shards. Only images, `cls` and `json` are read: nothing is ever unpickled."""

import json
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from webdataset.tariterators import base_plus_ext

from ssltk.data import decoding
from ssltk.data.records import Record, clean_name
from ssltk.data.sources import remote
from ssltk.data.sources.folders import is_litter, suffix_of
from ssltk.data.sources.parts import Part
from ssltk.errors import UserError


@dataclass(kw_only=True, eq=False)
class Shard(Part):
    def identity(self):
        yield remote.name_of(self.location), self.size, self.domain

    def read(self, seed: int | None = None) -> Iterator[Record]:
        left_out = Counter[str]()
        for key, group in groupby(self._members(), key=lambda member: base_plus_ext(member[0])[0] or member[0]):
            members = list(group)
            images = [(name, content) for name, content in members if suffix_of(name) in decoding.SUFFIXES]
            if not images:
                left_out[f".{suffix_of(members[0][0])}"] += 1
            for name, content in images:
                yield self._record(key, name, content, dict(members), alone=len(images) == 1)
        self.left_out = left_out

    def _members(self) -> Iterator[tuple[str, bytes]]:
        try:
            with (
                remote.open_bytes(self.location) as stream,
                tarfile.open(
                    fileobj=stream, mode="r:*" if not remote.is_url(self.location) else "r|*", tarinfo=_Header
                ) as archive,
            ):
                while member := archive.next():
                    archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
                    name = member.name.removeprefix("./")
                    if member.isdir() or any(map(is_litter, name.replace("../", "").split("/"))):
                        continue
                    wanted = suffix_of(name) in decoding.SUFFIXES or suffix_of(name) in ("cls", "json")
                    file = archive.extractfile(member) if wanted and member.isfile() else None
                    yield name, file.read() if file else b""
        except _TooLarge as error:
            raise UserError(f"{self.name}: {error} is over the limit of {decoding.MAX_BYTES >> 30} GiB.") from None
        except (tarfile.TarError, EOFError, OSError, zlib.error) as error:
            reason = str(error).splitlines()[0].rstrip(":")
            raise UserError(f"{self.name} is cut short or is no tar file ({reason}). Copy it again.") from None

    def _record(self, key: str, name: str, content: bytes, members: dict[str, bytes], alone: bool) -> Record:
        # "a.v1.png" takes "a.v1.cls" if there is one, and otherwise "a.cls".
        stem = name.rpartition(".")[0]
        cls, notes = (members.get(f"{stem}.{kind}", members.get(f"{key}.{kind}")) for kind in ("cls", "json"))
        try:
            facts: Any = json.loads(notes) if notes else {}
            facts = facts if isinstance(facts, dict) else {}
            label = facts["label"] if facts.get("label") is not None else cls and cls.decode("utf-8-sig")
            labels = label if isinstance(label, list) else facts.get("labels")
            return Record(
                stem if alone else name,
                content,
                label=None if isinstance(label, list) or label in (b"", -1, "-1") else clean_name(label),
                domain=self.domain or clean_name(facts.get("domain")),
                labels=None if labels is None else _names(labels),
                difficult=_names(facts.get("difficult")),
                path=clean_name(facts.get("path")),
                shard=self.name,
            )
        except (ValueError, RecursionError) as error:
            raise UserError(f"{self.name}: the cls or json of {name} cannot be read: {error}.") from None


def _names(value: object) -> tuple[str, ...]:
    items = value if isinstance(value, list) else value.split("|") if isinstance(value, str) else []
    return tuple(filter(None, map(clean_name, items)))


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
        if self.size > decoding.MAX_BYTES:
            raise _TooLarge(self.name)
