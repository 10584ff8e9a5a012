"""A folder inside a zip or a tar, which is read without being unpacked."""

import os
import posixpath
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

from ssltk import urls
from ssltk.data import decoder, dicom
from ssltk.data.records import Record
from ssltk.data.sources import folders, layouts, remote, shards, tars
from ssltk.data.sources.filenames import has_litter, is_annotation, suffix_of
from ssltk.data.sources.indexed import Files
from ssltk.data.sources.parts import Options, Part, Records
from ssltk.errors import UserError, unknown

_UTF_8 = 0x800


class ZipReader:
    """Opens its zip once in each process, since workers that shared a file would move each other's place in it."""

    def __init__(self, location: str, file: str) -> None:
        self.location, self.file = location, file
        self._opened: dict[int, zipfile.ZipFile] = {}

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return ZipReader, (self.location, self.file)

    def __del__(self) -> None:
        if (archive := self._opened.get(os.getpid())) and archive.fp:
            archive.fp.close()

    @property
    def archive(self) -> zipfile.ZipFile:
        if os.getpid() not in self._opened:
            file = remote.open_bytes(self.file)
            try:
                self._opened[os.getpid()] = zipfile.ZipFile(file)
            except (zipfile.BadZipFile, OSError, UnicodeDecodeError) as error:
                file.close()
                raise UserError(f"{urls.cleaned(self.location)} is cut short or is no zip file ({error}).") from None
        return self._opened[os.getpid()]

    def read(self, member: zipfile.ZipInfo) -> bytes:
        name = f"{urls.cleaned(self.location)}: {member.filename}"
        if member.file_size > decoder.MAX_BYTES:
            raise UserError(f"{name} is over the limit of {decoder.MAX_BYTES >> 30} GiB.")
        if member.flag_bits & 1:
            raise UserError(f"{name} needs a password. Unpack the zip first.")
        try:
            return self.archive.read(member)
        except (zipfile.BadZipFile, NotImplementedError, EOFError, OSError, zlib.error) as error:
            raise UserError(f"{name} cannot be read ({error}). Copy the zip again, or unpack it.") from None

    def holds_dicom(self, member: zipfile.ZipInfo) -> bool:
        """Scanners name their files IM0001, or by a number with dots in it."""
        with suppress(zipfile.BadZipFile, RuntimeError, EOFError, zlib.error), self.archive.open(member) as file:
            return dicom.is_dicom(file.read(dicom.START)) and posixpath.basename(member.filename) != "DICOMDIR"
        return False


@dataclass
class _FromZip:
    reader: ZipReader
    members: dict[str, zipfile.ZipInfo]

    def __call__(self, record: Record) -> bytes:
        return self.reader.read(self.members[record.key])


@dataclass
class _FromTar:
    location: str
    members: dict[str, tars.Member]

    def __call__(self, record: Record) -> bytes:
        member = self.members[record.key]
        with remote.open_bytes(self.location) as file:
            file.seek(member.offset or 0)
            return file.read(member.size)


@dataclass(frozen=True, kw_only=True, eq=False)
class CompressedFolder(Part):
    """A folder in a tar that can be read only from its start."""

    listed: dict[str, Record] = field(default_factory=dict)
    """By their members' names."""

    masks: dict[str, str] = field(default_factory=dict)
    """Their members' names, by their images' keys."""

    def read(self, seed: int | None = None) -> Records:
        waiting, wanted = dict(self.listed), set(self.masks.values())
        masks = {x.name: x.content for x in tars.members(self.location, wanted.__contains__)} if wanted else {}
        with closing(tars.members(self.location, waiting.__contains__)) as members:
            for member in members:
                if record := waiting.pop(member.name, None):
                    yield replace(record, content=member.content, mask=masks.get(self.masks.get(record.key, "")))
                if not waiting:
                    return

    def read_labels(self) -> Records:
        yield from self.listed.values()

    def identity(self) -> Iterator[object]:
        yield self.size, self.domain
        yield from ((record.key, record.classes, record.domain) for record in self.listed.values())


def open_zip(location: str, inner: str, options: Options) -> Part:
    reader = ZipReader(location, remote.on_disk(location))
    members = {_name_of(member): member for member in reader.archive.infolist()}
    names = [name for name in members if not name.endswith("/") and not has_litter(name)]
    scans = {name for name in names if re.fullmatch(r"\d*", suffix_of(name)) and reader.holds_dicom(members[name])}
    part, prefix, masks = _label(location, names, inner, options, lambda name: reader.read(members[name]), scans)
    load = _FromZip(reader, {record.key: members[prefix + record.key] for record in part.listed})
    load_mask = _FromZip(reader, {key: members[name] for key, name in masks.items()})
    return replace(part, load=load, load_mask=load_mask, size=sum(member.file_size for member in members.values()))


def _name_of(member: zipfile.ZipInfo) -> str:
    """macOS and Info-ZIP write UTF-8 without the flag that says so, which zipfile then reads as code page 437."""
    name = member.filename
    if not member.flag_bits & _UTF_8:
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/").removeprefix("./")


def holds_a_folder(location: str) -> bool:
    """A shard has its labels beside its images. An archive has its images in folders, or a table among them."""
    with closing(tars.members(location, lambda name: suffix_of(name) == "json")) as members:
        start = {member.name: member.content for member in islice(members, 64)}
    images = [name for name in start if suffix_of(name) in decoder.SUFFIXES]
    keys = set(map(shards.key_of, images))
    if any(shards.has_label({name: content}) for name, content in start.items() if shards.key_of(name) in keys):
        return False
    stems = {name.rpartition(".")[0] for name in images}
    has_masks = any((is_annotation(name, stems) or ".")[0] != "." for name in images)  # a_mask.png has its own key.
    return has_masks or any("/" in name for name in images or start) or any(map(folders.is_metadata, start))


def open_tar(location: str, inner: str, options: Options) -> Part | None:
    """None if labels turn up beside its images after all, which makes it a shard."""
    members, labelled = {}, set()
    for member in tars.members(location, lambda name: folders.is_metadata(name) or suffix_of(name) == "json"):
        if shards.has_label({member.name: member.content}):
            labelled.add(shards.key_of(member.name))
        members[member.name] = member if folders.is_metadata(member.name) else member._replace(content=b"")
    if not inner and any(shards.key_of(name) in labelled for name in members if suffix_of(name) in decoder.SUFFIXES):
        return None
    files, prefix, masks = _label(location, members, inner, options, lambda name: members[name].content)
    size = sum(member.size for member in members.values())
    if all(member.offset is not None for member in members.values()):
        load = _FromTar(location, {record.key: members[prefix + record.key] for record in files.listed})
        load_mask = _FromTar(location, {key: members[name] for key, name in masks.items()})
        return replace(files, load=load, load_mask=load_mask, size=size)
    return CompressedFolder(
        location=location,
        listed={prefix + record.key: record for record in files.listed},
        masks=masks,
        length=files.length,
        stored=files.stored,
        size=size,
        exact_names=files.exact_names,
        notes=files.notes,
        left_out=files.left_out,
        other_splits=files.other_splits,
    )


def _label(
    location: str,
    names: Iterable[str],
    inner: str,
    options: Options,
    read: Callable[[str], bytes],
    scans: Container[str] = (),
) -> tuple[Files, str, dict[str, str]]:
    """The images under the folder `inner`, the prefix that their keys lack, and their masks' members by key.

    `scans` are images whatever their names.
    """
    archive, names = urls.cleaned(location), sorted(names, key=lambda name: name.split("/"))
    images = dict.fromkeys(name for name in names if suffix_of(name) in decoder.SUFFIXES or name in scans)
    prefix = _prefix(archive, names, images, inner)
    tree = folders.Tree(f"{archive}/{inner}" if inner else archive, prefix=prefix)
    for name in names:
        if name.startswith(prefix):
            (tree.images if name in images else tree.others).append(name.removeprefix(prefix))
        elif name in images:
            tree.around.append(name)
    part = folders.label_tree(tree, options, Path, lambda name: read(prefix + name))
    masks = {x.key: posixpath.normpath(prefix + x.mask.as_posix()) for x in part.listed if isinstance(x.mask, Path)}
    listed = [replace(x, content=b"", shard=tree.name, mask=b"" if x.key in masks else None) for x in part.listed]
    part = replace(part, listed=listed)
    if not tree.images and (tree.containers or any(suffix_of(name) in ("zip", "npy", "npz") for name in tree.others)):
        part = part.noting(f"{archive} holds other archives, which must be unpacked from it first")
    if options.layout == "auto" and (unused := folders.label_tables([*names, *tree.others])):
        part = part.noting(f"to take labels from {unused[0]}, unpack the archive and give that file as the source")
    return part, prefix, masks


def _prefix(archive: str, names: list[str], images: Collection[str], inner: str) -> str:
    """The folder that was archived is no class or domain, so `inner` may be given with or without it."""
    shared = layouts.shared_by(map(layouts.folder_of, images))
    wrappers = ["".join(f"{name}/" for name in shared[:depth]) for depth in range(len(shared) + 1)]
    if not inner:
        with_table = [x for x in wrappers if any(x + table in names for table in folders.METADATA)]
        return with_table[0] if with_table else wrappers[-1]
    for wrapper in wrappers:
        if any(name.startswith(f"{wrapper}{inner}/") for name in images):
            return f"{wrapper}{inner}/"
    inside = sorted({folder[len(shared)] for name in images if len(folder := layouts.folder_of(name)) > len(shared)})
    raise UserError(f"{archive}: {unknown('folder of images', inner, inside)}")
