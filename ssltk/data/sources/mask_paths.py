"""Tell masks from images by their paths, and find the image that each belongs to."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from ssltk.data.sources import layouts, splits
from ssltk.data.sources.filenames import annotated_stem, is_annotation, is_mask

_OF_MASKS = {"mask", "masks", "label", "labels", "annotation", "annotations", "ann", "segmentation", "segmentations"}
_OF_MASKS |= {"gt", "ground", "truth", "groundtruth"}
_OF_OTHERS = {"depth", "object"}


@dataclass
class Pairs:
    masks: dict[str, str] = field(default_factory=dict)
    """By their images."""
    annotations: dict[str, str] = field(default_factory=dict)
    """The kind of each file that is no image of its own, masks among them."""

    def unused(self, paths: Iterable[str]) -> Counter[str]:
        used = set(self.masks.values())
        return Counter(self.annotations[path] for path in paths if path in self.annotations and path not in used)


def pair(paths: Collection[str]) -> Pairs:
    """An image with several masks gets none, since any one of them would call the others' regions background."""
    pairs, found = Pairs(), defaultdict(list)
    by_stem = {path.rpartition(".")[0]: path for path in paths}
    mirrors = _mirrors(set(map(layouts.folder_of, paths)))
    for path in paths:
        folder, _, name = path.rpartition("/")
        if folder in mirrors:
            top, prefixes = mirrors[folder]
            pairs.annotations[path] = f"in {top}"
            stems = [start + stem for stem in (name.rpartition(".")[0], annotated_stem(name)) for start in prefixes]
            stem = next(filter(by_stem.__contains__, stems), None)
            if stem and not _OF_OTHERS & set(splits.words_of(top)):
                found[by_stem[stem]].append(path)
        elif kind := is_annotation(path, by_stem):
            pairs.annotations[path] = kind
            if is_mask(kind):
                found[by_stem[annotated_stem(path)]].append(path)
    pairs.masks = {image: masks[0] for image, masks in found.items() if len(masks) == 1}
    return pairs


def annotated_by(name: str, siblings: Collection[str]) -> list[str]:
    """The folders whose annotations a folder holds: `masks` has those of `images`, and `val_masks` those of `val`.

    `mask` beside `no_mask` is a class, and so has none.
    """
    words = set(splits.words_of(name))
    if not words & (_OF_MASKS | _OF_OTHERS):
        return []
    rest = words - _OF_MASKS - _OF_OTHERS - {"class", "dir"}
    others = {other: set(splits.words_of(other)) for other in sorted(siblings) if other != name}
    if found := [x for x, own in others.items() if own and own - layouts.FILLER - {"jpeg", "dir"} == rest]:
        return found
    if words <= {"ground", "truth", "groundtruth", "gt", "masks"}:  # MVTec's mirrors its test split.
        return [x for x in others if splits.role_of(x) == "test"] or [x for x in others if splits.role_of(x)]
    return []


def _mirrors(folders: set[layouts.Folder]) -> dict[str, tuple[str, list[str]]]:
    """For each folder within one of annotations, that one's name and how the paths of its images may begin."""
    tops = {}
    for parent, names in layouts.children_of(folders).items():
        for name in names:
            if annotated := annotated_by(name, names):
                tops[*parent, name] = [(*parent, other) for other in annotated]
            elif parent in folders and len(names) == 1 and annotated_by(name, ["images"]):
                tops[*parent, name] = [parent]
    mirrors = {}
    for folder in folders:
        if depth := next((depth for depth in range(1, len(folder) + 1) if folder[:depth] in tops), 0):
            prefixes = ["".join(f"{name}/" for name in (*top, *folder[depth:])) for top in tops[folder[:depth]]]
            mirrors["/".join(folder)] = folder[depth - 1], prefixes
    return mirrors
