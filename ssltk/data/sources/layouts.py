"""What the folders on an image's path mean: a class, a domain, a split or nothing."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import takewhile

from ssltk.data.records import clean_name
from ssltk.data.sources import splits
from ssltk.errors import UserError

Folder = tuple[str, ...]
FILLER = {"images", "image", "img", "imgs", "jpegimages", "pics", "pictures", "photos", "files", "data", "set"}
_PORTIONS = {"part", "batch", "shard", "chunk"}
_MAY_BE_CLASSES = {"part", "batch", "set"}
_OF_A_BAND = re.compile(
    r"(.*[/_.-]|)((?:b|band|ch|channel|w)_?\d\d?a?|red|green|blue|yellow|nir|dapi|vv|vh)\.(?:tiff?|png|jp2)",
    re.IGNORECASE,
)
_LAYOUTS = (
    'Set the layout (data.layout, --layout) to "flat" for no labels, or to "class", "domain", "domain/class" or '
    '"class/domain" for the top levels.'
)


@dataclass
class Meanings:
    """The class and the domain of each folder that holds images."""

    names: dict[Folder, dict[str, str | None]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def folder_of(path: str) -> Folder:
    return tuple(path.split("/")[:-1])


def shared_by(folders: Iterable[Folder]) -> Folder:
    """The deepest folder that holds them all."""
    levels = takewhile(lambda names: len(set(names)) == 1, zip(*set(folders), strict=False))
    return tuple(names[0] for names in levels)


def interpret(where: str, images: Iterable[str], layout: str, buckets: Collection[str] = ()) -> Meanings:
    """`buckets` are the top folders that a downloader made."""
    examples = {folder_of(image): image for image in images}
    meaningful, meanings = {folder: folder for folder in examples}, Meanings()
    if layout == "auto":
        meaningful, dropped = _without_plumbing(examples, buckets)
        series = [name for name in dropped if set(splits.words_of(name)) <= _MAY_BE_CLASSES and name not in buckets]
        if len(series) > 1 and not any(meaningful.values()):
            raise UserError(f"cannot tell whether {_some(series)} in {where} are classes. {_LAYOUTS}")
        if dropped:
            meanings.notes.append(f"folders that are no classes or domains: {_some(dropped)}")
        layout = _infer(where, {meaningful[folder]: image for folder, image in examples.items()})
    for folder, names in meaningful.items():
        meanings.names[folder] = dict(zip(layout.split("/"), map(clean_name, names), strict=False))
    return meanings


def split_names(folders: Iterable[Folder]) -> set[str]:
    """The names of the folders that are splits, at any depth."""
    return {name for siblings in children_of(folders).values() for name in _splits_among(siblings)}


def refuse_splits(where: str, folders: Iterable[Folder]) -> None:
    for parent, siblings in children_of(folders).items():
        names = _splits_among(siblings)
        if len(set(map(splits.role_of, names))) > 1:
            example = min(names, key=lambda name: splits.role_of(name) != "train")
            raise UserError(
                f"{'/'.join((where, *parent))} holds the splits {_some(names)}. Name one of them, as in "
                f"'{where}#{example}', or set the layout (data.layout, --layout) to \"flat\" for no labels."
            )


def refuse_bands_apart(where: str, images: Collection[str]) -> None:
    scenes = defaultdict(list)
    for match in filter(None, map(_OF_A_BAND.fullmatch, images)):
        scenes[match[1]].append(match[0])
    whole = [files for files in scenes.values() if len(files) > 1]
    if 2 * sum(map(len, whole)) > len(images):
        raise UserError(
            f"cannot tell whether {whole[0][0]} and {whole[0][1]} in {where} are two images, or two bands of one. "
            "Stack bands into one TIFF for each image, as `gdal_merge -separate` does. For images, set the layout "
            '(data.layout, --layout) to "flat", or to what the folders mean.'
        )


def children_of(folders: Iterable[Folder]) -> dict[Folder, set[str]]:
    children = defaultdict(set)
    for folder in set(folders):
        for depth, name in enumerate(folder):
            children[folder[:depth]].add(name)
    return dict(sorted(children.items()))


def _splits_among(siblings: Collection[str]) -> list[str]:
    """Those of a folder's subfolders that are splits. "train" among other classes is a vehicle."""
    by_rest = defaultdict(list)
    for name in siblings:
        if splits.role_of(name):
            by_rest[frozenset(splits.other_words_of(name)) - FILLER].append(name)
    found = []
    for rest, names in by_rest.items():
        roles = set(map(splits.role_of, names))
        alone = len(names) == len(siblings)
        if len(roles - {"unlabelled"}) > 1 or (alone and (len(roles) > 1 or not rest)):
            found += names
    return sorted(found)


def _without_plumbing(
    examples: Mapping[Folder, str], buckets: Collection[str]
) -> tuple[dict[Folder, Folder], list[str]]:
    """Each folder's path without the names that say only how the files were stored, and those names."""
    children = children_of(examples)
    plumbing = {parent: _plumbing_among(names) for parent, names in children.items()}
    if () in plumbing:
        plumbing[()] |= children[()] & set(buckets)
    kept = {
        folder: tuple(name for depth, name in enumerate(folder) if name not in plumbing[folder[:depth]])
        for folder in examples
    }
    return kept, sorted({name for names in plumbing.values() for name in names})


def _plumbing_among(siblings: set[str]) -> set[str]:
    words = {name: set(splits.words_of(name)) for name in siblings}
    holders = {name for name in siblings if words[name] and words[name] <= FILLER | _PORTIONS}
    # Names such as HAM10000_images_part_1 and _2 differ only in their numbers.
    numbered = len({re.sub(r"\d+", "", name) for name in siblings}) == 1
    if len(siblings) > 1 and numbered and words[min(siblings)] & {"images", *_PORTIONS}:
        return siblings
    alike = len({frozenset(words[name]) for name in siblings}) == 1
    return siblings if alike and holders == siblings else set(_splits_among(siblings))


def _infer(where: str, examples: Mapping[Folder, str]) -> str:
    by_depth = {len(folder): image for folder, image in examples.items() if folder}
    depth = max(by_depth, default=0)
    tops_above = defaultdict(set)
    for folder in examples:
        if len(folder) == 2:
            tops_above[folder[1]].add(folder[0])
    shared = any(len(tops) > 1 for tops in tops_above.values())
    # Loose images are a domain's unlabelled ones only where each top folder has classes, and they have two in common.
    with_classes = set().union(*tops_above.values())
    are_domains = sum(len(tops) > 1 for tops in tops_above.values()) > 1 and all(
        folder[0] in with_classes for folder in examples if folder
    )
    if depth > 2 or (len(by_depth) > 1 and not are_domains):
        paths = " and ".join(list(by_depth.values())[:2])
        raise UserError(f"cannot tell what the folders in {where} mean, as in {paths}. {_LAYOUTS}")
    if depth == 2 and not shared and 1 < len(with_classes) < len(tops_above):
        top, below = next(folder for folder in examples if len(folder) == 2)
        raise UserError(
            f"cannot tell what the folders in {where} mean, since no two of the top ones share a subfolder's name. "
            f"Either {top} is a domain and {below} a class, or {top} is a class with folders inside. Set the layout "
            '(data.layout, --layout) to "domain/class" or to "class", or to "flat" for no labels.'
        )
    return ("flat", "class", "domain/class")[depth]


def _some(names: list[str]) -> str:
    return ", ".join(names if len(names) <= 5 else [*names[:4], "..."])
