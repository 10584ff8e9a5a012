"""Cut images into tiles and run a model on them: those with masks, to learn from, and any other, to be answered."""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, tee, zip_longest
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ssltk import console
from ssltk.contracts.evaluator import Tile
from ssltk.data import decoder
from ssltk.data.bands import Bands
from ssltk.data.masks import IGNORE, Contents, Legend, check_size, read_mask
from ssltk.data.raster import Raster, Unreadable
from ssltk.data.records import Record
from ssltk.data.resize import Pixels, resized, size_of
from ssltk.data.unreadable import Skipped
from ssltk.errors import UserError
from ssltk.inference.framing import Framed
from ssltk.inference.model import Model
from ssltk.inference.patch_reader import PatchReader, side_for
from ssltk.inference.tiling import Box, Place, Size, Tiling

SIDE, DEPTHS = 518, (0.25, 0.5, 0.75, 1.0)
MOST_TILES, MOST_WITH_COPIES, ZOOMS = 160, 40, (1.5, 1.2, 1.35)


class Scene(NamedTuple):
    """A decoded image. Deep bands stay as they are stored, and are scaled a tile at a time."""

    record: Record
    size: Size
    crop: Callable[[Box], Pixels]


class Cut(NamedTuple):
    record: Record
    size: Size
    """Of the whole image."""
    place: Place
    pixels: Tensor
    """[channels, height, width], at the tiling's size."""


class Survey(NamedTuple):
    """What a set's masks hold. Making it checks every one."""

    contents: dict[str, Contents]
    sizes: dict[str, Size]

    @classmethod
    def of(cls, records: Iterable[Record]) -> "Survey":
        survey = cls({}, {})
        for record in records:
            if record.mask is not None:
                mask = read_mask(record)
                survey.contents[record.key], survey.sizes[record.key] = mask.contents, mask.values.shape[::-1]
        return survey

    def tiling(self, legend: Legend) -> Tiling:
        areas, edges = Counter[int](), Counter[int]()
        for mask in self.contents.values():
            for value, index in legend.classes_in(mask).items():
                areas[index] += mask.areas[value]
                edges[index] += mask.edges[value]
        thickness = min((areas[x] / max(edges[x], 1) for x in areas if x != IGNORE), default=1)
        return Tiling.of(list(self.sizes.values()), thickness)

    def allowances(self, legend: Legend, tiling: Tiling) -> dict[str, int]:
        """How many tiles each image gives. If not all fit, the classes take turns to choose the images."""
        keys = random.Random(0).sample(list(self.contents), len(self.contents))
        classes = {key: set(legend.classes_in(self.contents[key]).values()) for key in keys}
        chosen = _in_turns([key for key in keys if index in classes[key]] for index in range(len(legend.values)))
        share = max(MOST_TILES // max(len(chosen), 1), 1)
        return {key: min(len(list(tiling.places(self.sizes[key]))), share) for key in chosen[:MOST_TILES]}


class Tiler:
    """`side` is that of the model's frame, which by default follows the tiles'."""

    def __init__(self, model: Model, tiling: Tiling, side: int | None = None) -> None:
        size = tiling.width, tiling.height
        self.tiling, self.reader = tiling, PatchReader(model, size, side or side_for(size, SIDE), DEPTHS)
        self.model = self.reader.model

    def scenes(self, records: Iterable[Record], skipped: Skipped) -> Iterator[Scene]:
        """One at a time, since each may be huge."""
        tally = skipped.for_one_set()
        for record in records:
            try:
                scene = _opened(record, self.model.bands)
            except Unreadable as error:
                tally.note(1, [(record.name, str(error))])
            else:
                tally.note(1)
                yield scene
                del scene
        tally.check()

    def cut(self, scene: Scene, place: Place) -> Cut:
        pixels = resized(scene.crop(place.box), self.tiling.width, self.tiling.height, "bicubic").permute(2, 0, 1)
        pixels = pixels.expand(self.model.bands.count, -1, -1).contiguous()
        return Cut(scene.record.without_content(), scene.size, place, pixels)

    def cover(self, scene: Scene) -> Iterator[Cut]:
        return (self.cut(scene, place) for place in self.tiling.places(scene.size))

    def read(self, cuts: Iterable[Cut]) -> Iterator[tuple[Cut, Tensor]]:
        """Each with its patches, which are on the model's device."""
        cuts, again = tee(cuts)
        return zip(again, (patches for _, patches in self.reader.read(map(self._framed, cuts))), strict=True)

    def with_masks(
        self, records: Iterable[Record], legend: Legend, allowances: dict[str, int], skipped: Skipped, augment: bool
    ) -> dict[str, list[Tile]]:
        """By key, the tiles of the images that have an allowance. To `augment` a few, each gets enlarged copies."""
        count = sum(allowances.values())
        zooms = ZOOMS[: max(MOST_WITH_COPIES // max(count, 1) - 1, 0)] if augment else ()
        scenes = self.scenes((record for record in records if record.key in allowances), skipped)
        examples, again = tee(x for scene in scenes for x in self._examples(scene, legend, allowances, zooms))
        tiles: dict[str, list[Tile]] = {}
        with console.progress("patches", count * (1 + len(zooms))) as advance:
            for (cut, patches), (_, mask, copy) in zip(self.read(x[0] for x in examples), again, strict=True):
                tiles.setdefault(cut.record.key, []).append(Tile(patches.half().cpu(), cut.pixels, mask, copy))
                advance(1)
        return tiles

    def _examples(
        self, scene: Scene, legend: Legend, allowances: dict[str, int], zooms: Sequence[float]
    ) -> Iterator[tuple[Cut, Tensor, bool]]:
        mask, draws = read_mask(scene.record), random.Random(scene.record.key)
        check_size(scene.record, mask, scene.size)
        classes, places = Image.fromarray(legend.classes(mask)), list(self.tiling.places(scene.size))
        draws.shuffle(places)
        shown = {place: classes.crop(place.box).histogram() for place in places}
        places = _in_turns([x for x in places if shown[x][index]] for index in range(len(legend.values)))
        for place in places[: allowances[scene.record.key]]:
            for box in [place.box, *(_part_of(place.box, zoom, draws) for zoom in zooms)]:
                small = classes.resize((self.tiling.width, self.tiling.height), Image.Resampling.NEAREST, box)
                yield self.cut(scene, Place(box, box)), torch.from_numpy(np.array(small)), box is not place.box

    def _framed(self, cut: Cut) -> Framed:
        (height, width), tile = self.reader.frame, cut.pixels.permute(1, 2, 0).numpy()
        return Framed(cut.record, resized(tile, width, height, "bicubic").permute(2, 0, 1), b"", (0, 0, 1, 1), b"")


def check_classes(legend: Legend, source: str) -> None:
    if len(legend.values) < 2:
        found = f"only the value {legend.names[0]}" if legend.values else "no class"
        raise UserError(f"the masks of {source} hold {found}, and a segmenter needs two classes.")
    if len(legend.values) >= IGNORE:
        raise UserError(f"the masks of {source} hold {len(legend.values):,} values, and {IGNORE - 1} is the limit.")


def _opened(record: Record, bands: Bands) -> Scene:
    if bands.ranges:
        image = decoder.read(record.content, None, bands.pages_are_bands, bands.alpha_is_band)
        raster = image if isinstance(image, Raster) else Raster(np.asarray(image))
        crop = partial(_scaled_part, bands, replace(raster, alpha=raster.alpha and not bands.alpha_is_band))
        crop((0, 0, 1, 1))  # Refuses other bands than the set's.
        return Scene(record, size_of(raster.values), crop)
    picture = bands.load(record.content)
    return Scene(record, size_of(picture), partial(_part, picture))


def _part(image: Pixels, box: Box) -> Pixels:
    return image.crop(box) if isinstance(image, Image.Image) else image[box[1] : box[3], box[0] : box[2]]


def _scaled_part(bands: Bands, raster: Raster, box: Box) -> Pixels:
    return bands.scale(replace(raster, values=np.asarray(_part(raster.values, box))))


def _part_of(box: Box, zoom: float, draws: random.Random) -> Box:
    """Not a mirror image, since a class may be the left one of two."""
    width, height = (max(round((box[2 + axis] - box[axis]) / zoom), 1) for axis in range(2))
    left, top = draws.randint(box[0], box[2] - width), draws.randint(box[1], box[3] - height)
    return left, top, left + width, top + height


def _in_turns(lists: Iterable[Sequence]) -> list:
    return [item for item in dict.fromkeys(chain.from_iterable(zip_longest(*lists))) if item is not None]
