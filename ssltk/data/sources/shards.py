"""Read WebDataset shards. Only images, `cls` and `json` are read: nothing is ever unpickled."""

import json
import re
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, islice

from ssltk.data import decoder
from ssltk.data.records import Record
from ssltk.data.sources import remote, tars
from ssltk.data.sources.filenames import is_annotation, is_mask, is_tar, suffix_of
from ssltk.data.sources.labels import is_number
from ssltk.data.sources.parts import Part, Records
from ssltk.data.sources.tables import columns
from ssltk.errors import UserError

Sample = dict[str, bytes]
"""The members that share a key, by name."""
SIDECARS = ("cls", "json")
_LABEL_KEY = re.compile(rb'"(labels?|domain|group|value)"\s*:')
_PEEK = 16
_MOST_MEMBERS = 256


@dataclass(frozen=True, kw_only=True, eq=False)
class Shard(Part):
    named: Mapping[str, str | int] = field(default_factory=dict)
    """`data.columns`, which may name the JSON's group and value, and the member that is the mask."""

    def read(self, seed: int | None = None) -> Records:
        """In the order stored, which is the only one that a tar offers."""
        return self._records(with_images=True)

    def read_labels(self) -> Records:
        return self._records(with_images=False)

    def identity(self) -> Iterator[object]:
        yield remote.name_of(self.location), self.size, self.domain
        if self.shuffled and self.stored:
            yield self.length, sorted(self.stored.classes.items()), sorted(self.stored.domains.items())

    def remarks(self) -> Sequence[str]:
        if any(is_tar(kind) or kind == ".gz" for kind in self.left_out) and not self.notes:
            return [f"{self.name} holds other archives, which must be unpacked from it first"]
        return self.notes

    def _records(self, with_images: bool) -> Records:
        left_out = Counter[str]()
        lone_images, lone_labels = set[int](), set[int]()
        apart: dict[str, Sample] = {}
        with closing(self._samples(with_images)) as samples:
            start = list(islice(samples, _PEEK))
            self._refuse_missing_fields([sample for _, sample in start])
            if self._may_lie_apart([sample for _, sample in start]):
                apart = self._all_sidecars()
            for key, sample in chain(start, samples):
                images = _images_in(sample)
                if not images and key not in apart:
                    left_out[f".{suffix_of(next(iter(sample)))}"] += 1
                    if has_label(sample):
                        lone_labels.add(hash(key))
                elif len(images) == len(sample) and not apart:
                    lone_images.add(hash(key))
                if hash(key) in lone_labels and hash(key) in lone_images:
                    raise UserError(
                        f"in {self.name}, the label of {key} lies apart from its image. A shard keeps each sample's "
                        "files together: make it again with `tar --sort=name`."
                    )
                images, mask = self._without_annotations(images, left_out) if len(images) > 1 else (images, None)
                members = apart[key] | sample if key in apart else sample
                yield from (self._record(key, name, members, images, mask) for name in images)
        return left_out

    def _samples(self, with_images: bool) -> Generator[tuple[str, Sample], None, None]:
        def wanted(name: str) -> bool:
            return suffix_of(name) in SIDECARS or (with_images and suffix_of(name) in decoder.SUFFIXES)

        key, stem, sample = "", "", Sample()
        with closing(tars.members(self.location, wanted)) as members:
            for member in members:
                if re.match(r"__[^/]*__(/|$)", member.name):  # WebDataset's own metadata.
                    continue
                # In cat.1.jpg, cat.2.jpg and so on, thousands of images share one key.
                is_full = len(sample) >= _MOST_MEMBERS and member.name.rpartition(".")[0] != stem
                if sample and (key_of(member.name) != key or is_full or member.name in sample):
                    yield key, sample
                    sample = {}
                key, stem = key_of(member.name), member.name.rpartition(".")[0]
                sample[member.name] = member.content
        if sample:
            yield key, sample

    def _refuse_missing_fields(self, start: list[Sample]) -> None:
        notes = b"".join(content for sample in start for name, content in sample.items() if suffix_of(name) == "json")
        for role in ("group", "value"):
            name = self.named.get(role)
            if name and not any(json.dumps(name, ensure_ascii=plain).encode() in notes for plain in (True, False)):
                raise UserError(f"data.columns: the json of the first samples of {self.name} has no '{name}'.")

    def _without_annotations(self, images: list[str], left_out: Counter[str]) -> tuple[list[str], str | None]:
        """The images and their mask. Within one sample, "a.mask.png" belongs to whichever other image there is."""
        kinds = {image: is_annotation(image, {key_of(image)}) for image in images}
        masks = [image for image, kind in kinds.items() if kind and is_mask(kind)]
        if (named := self.named.get("mask")) is not None:
            masks = [image for image in images if f".{named}." in f"{image.removeprefix(key_of(image))}."]
        kept = [image for image in images if not kinds[image] and image not in masks]
        if not kept:
            return images, None
        mask = masks[0] if len(masks) == 1 else None
        left_out.update(kinds[x] or f".{named}" for x in images if x != mask and x not in kept)
        return kept, mask

    def _may_lie_apart(self, start: list[Sample]) -> bool:
        """A label without an image shows it. So may a tar that ends in labels, as one of `*.jpg *.cls` does."""
        if any(has_label(sample) for sample in start):
            return any(has_label(sample) and not _images_in(sample) for sample in start)
        return suffix_of(tars.last_name(self.location)) == "cls"

    def _all_sidecars(self) -> dict[str, Sample]:
        """For a tar that was made in a folder's own order, where a label may be anywhere."""
        found: dict[str, Sample] = {}
        for key, sample in self._samples(with_images=False):
            if sidecars := {name: content for name, content in sample.items() if suffix_of(name) in SIDECARS}:
                found.setdefault(key, {}).update(sidecars)
        return found

    def _record(self, key: str, name: str, members: Sample, images: list[str], mask: str | None) -> Record:
        stem = name.rpartition(".")[0]
        cls, notes = (self._sidecar(kind, stem, key, members, images) for kind in SIDECARS)
        try:
            facts = json.loads(notes) if notes else {}
            facts = facts if isinstance(facts, dict) else {}
            if facts.get("label") is None and cls:
                facts["label"] = cls.decode("utf-8-sig")
        except (ValueError, RecursionError) as error:
            raise UserError(f"{self.name}: the cls or json of {name} cannot be read: {error}.") from None
        if "value" not in self.named and not is_number(facts.get("value")):
            facts["value"] = None
        facts |= {role: facts.get(self.named[role]) for role in ("group", "value") if role in self.named}
        facts["mask"] = members[mask] if mask else None
        return columns.record_of(stem if len(images) == 1 else name, members[name], facts, self.name, facts.get("path"))

    def _sidecar(self, kind: str, stem: str, key: str, members: Sample, images: list[str]) -> bytes | None:
        """ "a.v1.png" takes "a.v1.cls", or else "a.cls", or else one such as "a.label.CLS" that is no other image's."""
        exact = members.get(f"{stem}.{kind}", members.get(f"{key}.{kind}"))
        if exact is not None or len(members) == len(images):
            return exact
        by_stem = {name.rpartition(".")[0]: content for name, content in members.items() if suffix_of(name) == kind}
        others = {image.rpartition(".")[0] for image in images} - {stem, key}
        free = [other for other in (stem, key, *by_stem) if other in by_stem and other not in others]
        return by_stem[free[0]] if free else None


def key_of(name: str) -> str:
    """WebDataset's rule: the path up to the first dot of the file's name."""
    folder, slash, file = name.rpartition("/")
    return folder + slash + file.partition(".")[0]


def _images_in(sample: Sample) -> list[str]:
    return [name for name in sample if suffix_of(name) in decoder.SUFFIXES]


def has_label(sample: Sample) -> bool:
    return any(
        suffix_of(name) == "cls" or (suffix_of(name) == "json" and _LABEL_KEY.search(content))
        for name, content in sample.items()
    )
