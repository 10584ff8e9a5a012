"""Tell which of a table's columns, or of an archive's arrays, holds what."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from ssltk.data import decoder
from ssltk.data.records import Content, Record, clean_name, opaque
from ssltk.data.sources.labels import normalised, number_in
from ssltk.data.sources.parts import Options
from ssltk.data.sources.tables.label_lists import several
from ssltk.errors import UserError, unknown

ROLES = ("path", "label", "labels", "difficult", "domain", "split", "group", "value", "mask")
USUAL_NAMES = {
    "path": (
        *("path", "filepath", "imagepath", "imgpath", "filename", "fname", "file", "imagefile", "imagefilename"),
        *("image", "img", "imagename", "imgname", "imageid", "imgid", "imageindex", "paths", "filenames", "files"),
        *("images", "photo", "picture", "key", "id", "idcode", "name"),
    ),
    "label": (
        *("label", "class", "classname", "labelname", "classlabel", "category", "categoryname", "target", "finelabel"),
        *("species", "breed", "diagnosis", "classid", "labelid", "categoryid", "cls"),
    ),
    "labels": ("labels", "classes", "categories"),
    "difficult": ("difficult",),
    "domain": ("domain", "domainname", "domains"),
    "split": ("split", "subset", "set", "partition", "datasplit", "usage"),
    "group": ("group",),
    "value": ("value",),
    "mask": ("mask", "maskpath", "maskfile", "maskfilename", "masks", "segmentation", "annotation"),
}
"""For each role, the likeliest name first."""


def folded(name: str) -> str:
    """ "File Name", "file_name" and "filename" are one name."""
    return re.sub(r"[\W_]", "", name.casefold())


def for_training(by_role: Mapping[str, Any]) -> dict[str, Any]:
    """Without the roles that only tasks and scores read, which are no part of a training set's identity."""
    return {role: cells for role, cells in by_role.items() if role not in ("group", "value", "mask")}


def candidates(role: str, header: Sequence[str]) -> list[int]:
    names = [folded(name) for name in header]
    return [names.index(name) for name in USUAL_NAMES[role] if name in names]


def assign(
    where: str, header: Sequence[str], named: Mapping[str, str | int], holds_images: Callable[[int], bool]
) -> dict[str, int]:
    """Each role's position: where `data.columns` puts it, or else by its usual names. An empty name means none."""
    for role in named:
        if role not in ROLES:
            raise UserError(f"data.columns: {unknown('role', role, ROLES)}")
    found = {role: position_of(where, header, name) for role, name in named.items() if name != ""}
    taken = set(found.values())
    if "mask" not in named:
        maybe = [at for role in ("mask", "label", "labels") for at in candidates(role, header) if at not in taken]
        if masks := list(filter(holds_images, maybe)):
            found["mask"] = masks[0]
            taken |= set(masks)
    settled = {*named, "mask"}
    if named.keys() & {"label", "labels"} or "value" in found:
        settled |= {"label", "labels", "value"}  # What is named is the label, whatever the other columns are called.
    for role in ROLES:
        free = [position for position in candidates(role, header) if position not in taken]
        if role == "value" and found.keys() & {"label", "labels"}:
            continue
        if role in settled or not free:
            continue
        if [folded(name) for name in header].count(folded(header[free[0]])) > 1:
            raise UserError(f"{where} has two columns named '{header[free[0]].lower()}'. Keep one.")
        found[role] = free[0]
    return found


def refuse_rivals(
    where: str,
    header: Sequence[str],
    found: Mapping[str, int],
    others: Collection[int] = (),
    alike: Callable[[int, int], bool] = lambda first, second: False,
) -> None:
    """A label that is guessed never displaces another column that could be one. `class_id` is no rival of `class`."""
    label = found.get("label")
    if label is None or folded(header[label]) == "label":
        return
    stems = [re.sub(r"(?<=.)(name|id|label)$", "", folded(name)) for name in header]
    rivals = [at for at in dict.fromkeys([*candidates("label", header), *others]) if at not in found.values()]
    if names := [header[at] for at in rivals if stems[at] != stems[label] and not alike(label, at)]:
        raise UserError(
            f"cannot tell which column of {where} is the label: it has {', '.join([header[label], *names])}. "
            f'Name it, as in data.columns = {{label = "{header[label]}"}}, or set label = "" for none.'
        )


def roles_beside_images(
    where: str, header: Sequence[str], images: Sequence[str], classes: Sequence[str], options: Options
) -> dict[str, int]:
    """For Parquet and datasets, given the columns that hold images and those that are Hugging Face's ClassLabel."""
    named = {**options.columns, "path": _image_column(where, header, images, options.columns)}
    found = assign(where, header, named, lambda at: header[at] in images)
    if not named.keys() & {"label", "labels", "value"}:
        free = [at for at in map(header.index, classes) if at not in found.values()]
        if free and not found.keys() & {"label", "labels"}:
            found["label"] = free[0]
        if options.layout != "flat":
            refuse_rivals(where, header, found, [at for at in free if folded(header[at]) != "coarselabel"])
    return found


def position_of(where: str, header: Sequence[str], name: str | int) -> int:
    if isinstance(name, int):
        if not 0 <= name < len(header):
            raise UserError(f"data.columns: {where} has the columns 0 to {len(header) - 1}, and none at {name}.")
        return name
    if name in header:
        return header.index(name)
    names = [folded(column) for column in header]
    if folded(name) not in names:
        raise UserError(f"data.columns: in {where}, {unknown('column', name, filter(None, header))}")
    return names.index(folded(name))


def describe(header: Sequence[str], found: Mapping[str, int], used: Sequence[int] = ()) -> list[str]:
    """Notes on the columns that were taken under another name, and on those that were ignored."""
    notes = [
        f"{role} from the column {header[position]}"
        for role, position in found.items()
        if role != "path" and folded(header[position]) != role
    ]
    taken = {*found.values(), *used}
    if ignored := [name for position, name in enumerate(header) if name and position not in taken]:
        more = f" and {len(ignored) - 8:,} more" if len(ignored) > 8 else ""
        notes.append(f"ignored columns: {', '.join(ignored[:8])}{more}")
    return notes


def _image_column(where: str, header: Sequence[str], images: Sequence[str], named: Mapping[str, str | int]) -> int:
    """The position of the images, given the names of the columns that could hold them."""
    if "path" in named:
        return position_of(where, header, named["path"])
    masks = {images[at] for role in ("mask", "label") for at in candidates(role, images)} | {named.get("mask")}
    images = [name for name in images if name not in masks] or images
    images = [name for name in images if name.lower() in decoder.SUFFIXES] or images
    usual = [images[position] for position in candidates("path", images)]
    if not usual and len(images) != 1:
        raise UserError(
            f"cannot tell which column of {where} holds the images: it has {', '.join(header)}. "
            f'Name it, as in data.columns = {{path = "{(images or header or ["image"])[0]}"}}.'
        )
    return header.index((usual or images)[0])


def class_names_in(feature: Any) -> Sequence[str]:
    """The names of a Hugging Face ClassLabel, or of a list of them, as an object or as JSON."""
    if isinstance(feature, list):
        return class_names_in(feature[0]) if feature else ()
    facts = feature if isinstance(feature, dict) else getattr(feature, "__dict__", {})
    return class_names_in(facts["feature"]) if "feature" in facts else facts.get("names") or ()


def by_name(value: Any, names: Sequence[str] | None) -> Any:
    """A numbered class's name. Where the classes have names, -1 is none of them."""
    if names and isinstance(value, list):
        return [by_name(item, names) for item in value]
    if names and isinstance(value, int) and value < len(names):
        return names[value] if value >= 0 else None
    return value


def record_of(
    key: str, content: Content, cells: Mapping[str, Any], shard: str | None = None, path: object = None
) -> Record:
    """A record from a row's cells, by role. A list under `label` is several labels, and a number under `labels` one."""
    label, labels = cells.get("label"), cells.get("labels")
    if isinstance(label, list | tuple):
        label, labels = None, label
    elif isinstance(labels, int | float):
        label, labels = labels if label is None else label, None
    where = f"{shard}: {key}" if shard else key
    if isinstance(labels, list | tuple) and any(isinstance(x, float) and x % 1 for x in labels):
        raise UserError(f"{where}: its labels are a list of fractions. Give names, or a 0 or 1 for each class.")
    group = clean_name(cells.get("group"))
    return Record(
        key,
        content,
        label=clean_name(label),
        domain=clean_name(cells.get("domain")),
        labels=None if labels is None else several(labels),
        difficult=several(cells.get("difficult")),
        path=clean_name(path),
        shard=shard,
        group=opaque(group and normalised(group)),
        value=number_in(cells.get("value"), where),
        mask=cells.get("mask"),
    )
