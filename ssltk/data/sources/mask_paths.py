"""Tell masks from images by their paths, and find the image that each belongs to."""

from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from ssltk.data.sources import layouts, splits
from ssltk.data.sources.filenames import annotated_stem, is_annotation, is_mask, suffix_of
from ssltk.data.sources.labels import means_unlabelled

_OF_MASKS = {"mask", "masks", "label", "labels", "annotation", "annotations", "ann", "segmentation", "segmentations"}
_OF_MASKS |= {"gt", "ground", "truth", "groundtruth"}
_OF_OTHERS = {"depth", "object"}


@dataclass
class Pairs:
    masks: dict[str, str] = field(default_factory=dict)
    """By their images."""
    annotations: dict[str, str] = field(default_factory=dict)
    """The kind of each file that is no image of its own, masks among them."""
    guessed: tuple[str, str] | None = None
    """A folder of masks and the folder of their images, if only the names of their files say so."""

    def unused(self, paths: Iterable[str]) -> Counter[str]:
        used = set(self.masks.values())
        return Counter(self.annotations[path] for path in paths if path in self.annotations and path not in used)


def pair(paths: Collection[str], may_guess: bool = True) -> Pairs:
    """An image with several masks gets none, since any one of them would call the others' regions background."""
    pairs, found = Pairs(), defaultdict(list)
    by_stem = {path.rpartition(".")[0]: path for path in paths}
    mirrors, pairs.guessed = _mirrors(paths, by_stem if may_guess else ())
    for path in paths:
        folder, _, name = path.rpartition("/")
        if folder in mirrors:
            top, prefixes = mirrors[folder]
            pairs.annotations[path] = f"in {top}"
            stems = [start + stem for start in prefixes for stem in _stems_for(name)]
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
    if not words & (_OF_MASKS | _OF_OTHERS) or means_unlabelled(name):
        return []
    rest = words - _OF_MASKS - _OF_OTHERS - {"class", "dir"}
    others = {other: set(splits.words_of(other)) for other in sorted(siblings) if other != name}
    if found := [x for x, own in others.items() if own and own - layouts.FILLER - {"jpeg", "dir"} == rest]:
        return found
    if words <= {"ground", "truth", "groundtruth", "gt", "fine", "coarse", "masks"}:  # MVTec's mirrors its test split.
        found = [x for x in others if splits.role_of(x) == "test"] or [x for x in others if splits.role_of(x)]
        return found or ([] if words <= {"gt", "masks"} else [x for x in others if not others[x] & _OF_MASKS])
    return []


def _stems_for(mask: str) -> tuple[str, ...]:
    """What the image of a file in a folder of masks may be called: "a" for a.png, a_mask_1.png or a_L.png."""
    stem = mask.rpartition(".")[0]
    return stem, annotated_stem(mask), stem.rpartition("_")[0]


def _mirrors(
    paths: Iterable[str], stems: Container[str]
) -> tuple[dict[str, tuple[str, list[str]]], tuple[str, str] | None]:
    """For each folder within one of annotations, that one's name and how its images' paths may begin. And a guess."""
    folders = defaultdict(list)
    for path in paths:
        folders[layouts.folder_of(path)].append(path)
    children, tops, guessed = layouts.children_of(folders), {}, None

    def below(folder: layouts.Folder) -> Iterator[str]:
        yield from folders.get(folder, ())
        for name in sorted(children.get(folder, ())):
            yield from below((*folder, name))

    for parent, names in children.items():
        suspects = [name for name in names if set(splits.words_of(name)) & (_OF_MASKS | _OF_OTHERS)]
        for name in suspects:
            if annotated := annotated_by(name, names):
                tops[*parent, name] = [(*parent, other) for other in annotated]
            elif parent in folders and len(names) == 1 and annotated_by(name, ["images"]):
                tops[*parent, name] = [parent]
            elif len(suspects) == 1 and not means_unlabelled(name):
                start = "".join(f"{x}/" for x in parent)
                masks = [x.removeprefix(f"{start}{name}/") for x in islice(below((*parent, name)), 20)]
                twins = [x for x in names - {name} if _are_masks_of(f"{start}{x}/", masks, stems)]
                if len(twins) == 1:
                    tops[*parent, name], guessed = [(*parent, twins[0])], (start + name, start + twins[0])
    mirrors = {}
    for folder in folders:
        if depth := next((depth for depth in range(1, len(folder) + 1) if folder[:depth] in tops), 0):
            homes = [(*top, *folder[depth:]) for top in tops[folder[:depth]]] + tops[folder[:depth]]
            prefixes = ["".join(f"{name}/" for name in home) for home in homes]
            mirrors["/".join(folder)] = folder[depth - 1], prefixes
    return mirrors, guessed


def _are_masks_of(folder: str, files: Collection[str], stems: Container[str]) -> bool:
    paired = [x for x in files if any(folder + stem in stems for stem in _stems_for(x))]
    return 2 * sum(suffix_of(x) not in ("jpg", "jpeg") for x in paired) > len(files)
