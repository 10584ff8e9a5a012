"""Parquet files with images inside, as Hugging Face and img2dataset write them. They are read a few rows at a time."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from ssltk import urls
from ssltk.data.records import Content
from ssltk.data.sources import remote, splits
from ssltk.data.sources.parts import Options, Part, Records
from ssltk.data.sources.tables import columns, label_lists
from ssltk.errors import UserError

if TYPE_CHECKING:
    import pyarrow.parquet

_BUFFER_BYTES = 1 << 20
_BATCH_BYTES = 4 << 20


@dataclass(frozen=True, kw_only=True, eq=False)
class Parquet(Part):
    roles: dict[str, str]
    """The column of each role."""
    split_names: tuple[str, ...] = ()
    """The values of the split column to take."""

    def read(self, seed: int | None = None) -> Records:
        return self._records(self.roles)

    def read_labels(self) -> Records:
        return self._records({role: name for role, name in self.roles.items() if role != "path"})

    def identity(self) -> Iterator[object]:
        roles = sorted(columns.for_training(self.roles).items())
        yield remote.name_of(self.location), self.size, self.domain, roles, self.split_names

    def _records(self, roles: dict[str, str]) -> Records:
        name, file_name = self.name, remote.name_of(self.location)
        for number, row in enumerate(_rows(self.location, roles)):
            if "split" in row and splits.name_in(row["split"]) not in self.split_names:
                continue
            image = row.get("path")
            row["mask"] = self._content(row.get("mask"))
            path = image.get("path") if isinstance(image, dict) else None
            yield columns.record_of(f"{file_name}/{number}", self._content(image) or b"", row, name, path)

    def _content(self, cell: Any) -> Content | None:
        """A cell without bytes may name a file. A server has no say in which of this machine's files are read."""
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path")
        if isinstance(cell, str) and cell:
            return None if remote.is_url(self.location) else Path(self.location).parent / cell
        return cell or None


def open_parquet(sizes: dict[str, int | None], options: Options) -> list[Part]:
    """Files of one set. Only the first of those at URLs is opened here, since each would cost several requests."""
    parts: list[Part] = []
    for location, size in sizes.items():
        length = None
        if not parts or not remote.is_url(location):
            with _opened(location) as file:
                roles, notes = _roles(urls.cleaned(location), file, options)
                length = file.metadata.num_rows
        size = size if remote.is_url(location) else remote.size_of(location)
        parts.append(Parquet(location=location, length=length, size=size, roles=roles, notes=list(notes)))
    with_splits = [part for part in parts if isinstance(part, Parquet) and "split" in part.roles]
    if not with_splits:
        splits.refuse_named(parts[0].name, options)
        return parts
    rows = (row for part in with_splits for row in _rows(part.location, {"split": part.roles["split"]}))
    chosen = splits.choose(parts[0].name, (splits.name_in(row["split"]) for row in rows), options)
    return [chosen.noted_on(replace(part, split_names=chosen.taken, length=None)) for part in with_splits]


def holds_images(location: str) -> bool:
    """If not, it may be a table of paths."""
    with _opened(location) as file:
        return any(_holds_bytes(getattr(field.type, "value_type", field.type)) for field in file.schema_arrow)


def rows_of(name: str, content: bytes) -> list[dict[str, Any]]:
    """All of a small file that is a table of paths and labels."""
    with _opened(name, io.BytesIO(content)) as file:
        return list(_named_rows(file, {column: column for column in file.schema_arrow.names}))


def _roles(name: str, file: "pyarrow.parquet.ParquetFile", options: Options) -> tuple[dict[str, str], list[str]]:
    from pyarrow import types

    schema = file.schema_arrow
    images = [field.name for field in schema if _holds_bytes(field.type)]
    if lists := [x.name for x in schema if not images and _holds_bytes(getattr(x.type, "value_type", x.type))]:
        raise UserError(
            f"in {name}, the column {lists[0]} holds a list of images in each row. "
            "Write it again with one image a row, as pandas' DataFrame.explode does."
        )
    if not images:
        raise UserError(f"{name} holds no images: its columns are {', '.join(schema.names)}.")
    features = _features(file)
    classes = [column for column in schema.names if columns.class_names_in(features.get(column, {}))]
    found = columns.roles_beside_images(name, schema.names, images, classes, options)
    if (chosen := schema.names[found["path"]]) not in images:
        raise UserError(f"data.columns: in {name}, the images are in {images[0]}, not in {chosen}.")
    if "labels" in found and "label" not in found and types.is_integer(schema.types[found["labels"]]):
        found["label"] = found.pop("labels")
    return {role: schema.names[at] for role, at in found.items()}, columns.describe(schema.names, found)


def _holds_bytes(kind: Any) -> bool:
    from pyarrow import types

    if types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return bool(types.is_binary(kind) or types.is_large_binary(kind) or types.is_binary_view(kind))


def _features(file: "pyarrow.parquet.ParquetFile") -> dict[str, Any]:
    """Hugging Face keeps the names of the classes in the file's metadata."""
    try:
        return dict(json.loads((file.schema_arrow.metadata or {})[b"huggingface"])["info"]["features"])
    except (KeyError, ValueError, TypeError):
        return {}


def _rows(location: str, roles: dict[str, str]) -> Iterator[dict[str, Any]]:
    with _opened(location) as file:
        if missing := [column for column in roles.values() if column not in file.schema_arrow.names]:
            raise UserError(f"{urls.cleaned(location)} has no column {missing[0]}, which the files before it have.")
        yield from _named_rows(file, roles)


def _named_rows(file: "pyarrow.parquet.ParquetFile", roles: dict[str, str]) -> Iterator[dict[str, Any]]:
    features = _features(file)
    names = {role: columns.class_names_in(features.get(column, {})) for role, column in roles.items()}
    wanted = list(dict.fromkeys(roles.values()))
    role = "labels" if "labels" in roles else "label"
    flags = role in roles and not names[role] and _has_flags(file, roles[role])
    # One row group at a time: pyarrow keeps what it has read for as long as its iterator lives.
    for group in range(file.num_row_groups):
        facts = file.metadata.row_group(group)
        rows = min(max(_BATCH_BYTES * facts.num_rows // max(facts.total_byte_size, 1), 1), 256)
        for batch in file.iter_batches(rows, row_groups=[group], columns=wanted, use_threads=False):
            values = batch.to_pydict()
            for index in range(batch.num_rows):
                cells = {role: values[column][index] for role, column in roles.items()}
                cells = label_lists.marked(cells) if flags else cells
                yield {role: columns.by_name(cell, names[role]) for role, cell in cells.items()}


def _has_flags(file: "pyarrow.parquet.ParquetFile", column: str) -> bool:
    if not hasattr(file.schema_arrow.field(column).type, "value_type"):
        return False
    first = next(file.iter_batches(256, columns=[column], use_threads=False), None)
    return first is not None and label_lists.are_flags(first.column(0).to_pylist())


@contextmanager
def _opened(location: str, stream: IO[bytes] | None = None) -> Iterator["pyarrow.parquet.ParquetFile"]:
    import pyarrow.parquet  # It takes a while to import, and most runs never need it.

    try:
        with stream or remote.open_bytes(location) as file:
            # With a buffer, a row group is read page by page and never whole.
            yield pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{urls.cleaned(location)} is cut short or is no Parquet file ({error}).") from None
