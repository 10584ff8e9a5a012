"""Images that a Python program holds: arrays, lists, and torch's and Hugging Face's datasets."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, ClassVar

import numpy as np
import torch

from ssltk.data.records import Record
from ssltk.data.sources import arrays, frames, splits
from ssltk.data.sources.indexed import Indexed
from ssltk.data.sources.items import Items, as_array, as_mask, is_image, is_mask
from ssltk.data.sources.parts import Options, Part, Records
from ssltk.data.sources.tables import columns, label_lists
from ssltk.errors import UserError

_IDENTIFYING_IMAGES = 16


@dataclass(frozen=True, kw_only=True, eq=False)
class Dataset(Indexed):
    dataset: Any
    items: Items

    def entry(self, index: int) -> Record:
        return self.items.record(index, self.dataset[index])

    def identity(self) -> Iterator[object]:
        length = self.length or 0
        yield length, self.domain, [values.tolist() for values in columns.for_training(self.items.cells).values()]
        yield from _identities(map(self.entry, range(0, length, length // _IDENTIFYING_IMAGES + 1)))


@dataclass(frozen=True, kw_only=True, eq=False)
class IterableDataset(Part):
    # Many take their own share when they find themselves in a loader's worker, and the rest would be lost.
    suits_workers: ClassVar[bool] = False
    dataset: Iterable[Any]
    items: Items

    def read(self, seed: int | None = None) -> Records:
        return (self.items.record(index, item) for index, item in enumerate(self.dataset))

    def identity(self) -> Iterator[object]:
        yield self.domain
        yield from _identities(islice(self.read(), _IDENTIFYING_IMAGES))


def is_place(spec: object) -> bool:
    return isinstance(spec, str | os.PathLike)


def is_table_of_domains(spec: object) -> bool:
    """A dict's keys are domains, unless they are `images` and `labels`, or the splits of a Hugging Face dataset."""
    return isinstance(spec, Mapping) and not hasattr(spec, "cast_column") and _named_arrays(spec) is None


def open_object(spec: Any, options: Options) -> list[Part]:
    cells: dict[str, Any] = {}
    if isinstance(spec, Mapping) and hasattr(spec, "cast_column"):
        chosen = splits.choose("the DatasetDict", spec, options)
        parts = [_open_dataset(spec[name], {}, options, f"{type(spec).__name__}[{name}]") for name in chosen.taken]
        return [chosen.noted_on(part) for part in parts]
    if isinstance(spec, tuple):
        spec = tuple(map(frames.by_position, spec))
    if isinstance(spec, Mapping):
        cells = _named_arrays(spec) or {}
        spec = cells.pop("path")
    elif isinstance(spec, tuple) and len(spec) == 2 and _are_images_and_masks(*spec):
        spec, cells = spec[0], {"mask": spec[1]}
    elif isinstance(spec, tuple) and len(spec) in (2, 3) and _holds_labels(spec[1]):
        spec, cells = spec[0], dict(zip(("label", "domain"), spec[1:], strict=False))
    cells = {role: as_array(x) if isinstance(x, torch.Tensor) else x for role, x in cells.items() if x is not None}
    if isinstance(spec, np.ndarray) and spec.ndim == 1 and spec.dtype.kind in "OU":
        spec = spec.tolist()
    if isinstance(spec, np.ndarray | torch.Tensor):
        if isinstance(cells.get("mask"), list | tuple):
            cells["mask"] = [as_mask(mask, f"mask {index}") for index, mask in enumerate(cells["mask"])]
        return [arrays.from_memory("array", as_array(spec), cells)]
    return [_open_dataset(spec, cells, options, type(spec).__name__)]


def _open_dataset(dataset: Any, cells: Mapping[str, Any], options: Options, name: str) -> Part:
    if isinstance(dataset, torch.utils.data.DataLoader):
        raise UserError("a DataLoader gives batches. Give its `.dataset`, which ssltk batches itself.")
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    indexed = indexed and not isinstance(dataset, torch.utils.data.IterableDataset)
    if not indexed and (isinstance(dataset, Iterator) or not isinstance(dataset, Iterable) or cells):
        raise UserError(f"cannot read images from a {name}. Give a path, an array, a list of images or a Dataset.")
    features = getattr(dataset, "features", None) if hasattr(dataset, "cast_column") else None
    if features:
        dataset = _undecoded(dataset, features)
    first = next(iter(dataset), None) if not indexed else dataset[0] if len(dataset) else None
    keys, notes = _keys_of(first, features or {}, options, name) if isinstance(first, Mapping) else ({}, [])
    if features:
        class_names = {role: columns.class_names_in(features[key]) for role, key in keys.items()}
    else:
        class_names = {"label": _classes_of(dataset)}
    given = {role: arrays.one_for_each(name, role, values, len(dataset)) for role, values in cells.items()}
    items = Items(name, keys, class_names, given, _has_flags(dataset, first, keys, class_names))
    if indexed:
        return Dataset(location=name, length=len(dataset), dataset=dataset, items=items, notes=notes)
    return IterableDataset(location=name, dataset=dataset, items=items, notes=notes)


def _has_flags(dataset: Any, first: Any, keys: Mapping[str, str], class_names: Mapping[str, Sequence[str]]) -> bool:
    role = "labels" if "labels" in keys else "label"
    if not (key := keys.get(role)) or class_names.get(role) or not isinstance(first[key], list):
        return False
    return label_lists.are_flags([item[key] for item in islice(dataset, _IDENTIFYING_IMAGES)])


def _undecoded(dataset: Any, features: Mapping[str, Any]) -> Any:
    """A Hugging Face dataset that gives each image's file, which ssltk then decodes as it does any other."""
    dataset = dataset.with_format(None)
    for key, feature in features.items():
        if type(feature).__name__ == "Image":
            raw = copy.copy(feature)
            raw.decode = False
            dataset = dataset.cast_column(key, raw)
    return dataset


def _keys_of(
    item: Mapping[str, Any], features: Mapping[str, Any], options: Options, name: str
) -> tuple[dict[str, str], list[str]]:
    header = list(item)
    images = [key for key, value in item.items() if is_image(value) or type(features.get(key)).__name__ == "Image"]
    classes = [key for key in header if columns.class_names_in(features.get(key))]
    options = replace(options, columns={**options.columns, "split": ""})
    found = columns.roles_beside_images(name, header, images, classes, options)
    if item and "mask" not in {*found, *options.columns} and item.get("mask", "") is None:
        found["mask"] = header.index("mask")  # The first image has none.
    if "labels" in found and "label" not in found and isinstance(item[header[found["labels"]]], int):
        found["label"] = found.pop("labels")
    return {role: header[position] for role, position in found.items()}, columns.describe(header, found)


def _classes_of(dataset: Any) -> Sequence[str]:
    """torchvision's datasets number their labels, and name them in `classes`."""
    while isinstance(dataset, torch.utils.data.Subset):
        dataset = dataset.dataset
    names = getattr(dataset, "classes", None)
    if not isinstance(names, list | tuple) or getattr(dataset, "target_transform", None):
        return ()
    return [name[0] if isinstance(name, tuple) else name for name in names]


def _named_arrays(spec: Mapping[Any, Any]) -> dict[str, Any] | None:
    roles = {name: role for role, names in arrays.NAMES.items() for name in names}
    found = {roles.get(str(key).lower(), ""): frames.by_position(value) for key, value in spec.items()}
    if "path" not in found or "" in found or is_place(found["path"]):
        return None
    return found if found.keys() - {"path", "domain"} or not is_place(_first_of(found["path"])) else None


def _are_images_and_masks(images: Any, masks: Any) -> bool:
    """Two arrays of three axes may also be two images, unless the first axis of both is too long for bands."""
    if isinstance(masks, list | tuple):
        return isinstance(images, list | tuple | np.ndarray | torch.Tensor) and any(map(is_mask, masks))
    shapes = [tuple(getattr(x, "shape", ())) for x in (images, masks)]
    if len(shapes[1]) not in (3, 4):
        return False
    return isinstance(images, list | tuple) or len(shapes[0]) == 4 or (len(shapes[0]) == 3 and min(shapes[0]) > 4)


def _holds_labels(values: Any) -> bool:
    return values is None or (hasattr(values, "__len__") and np.ndim(_first_of(values)) < 2)


def _first_of(values: Any) -> Any:
    if isinstance(values, torch.Tensor):
        values = as_array(values[:1])
    return values[0] if isinstance(values, list | tuple | np.ndarray) and len(values) else None


def _identities(records: Iterable[Record]) -> Iterator[object]:
    return ((record.digest(), record.classes, record.domain) for record in records)
