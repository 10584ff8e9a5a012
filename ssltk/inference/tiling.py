"""Cover an image of any size with tiles of one size, at the scale of the images that a task learned from."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from statistics import median_low
from typing import NamedTuple, Self

Size = tuple[int, int]
"""Width and height."""
Box = tuple[int, int, int, int]
"""Left, top, right and bottom, in the image's pixels."""

SIDE, STRETCH, OVERLAP, THINNEST = 512, 1.4, 1 / 8, 6
"""An image may be `STRETCH` times as long as a tile. Shrinking leaves the thinnest class `THINNEST` pixels across."""


class Place(NamedTuple):
    box: Box
    """What the tile shows."""
    core: Box
    """The part that it answers for. The cores cover each pixel once."""


@dataclass(frozen=True)
class Tiling:
    """A side is the root of an area. A tile shows a whole image whose side is from `least` to `most` pixels."""

    width: int
    height: int
    least: float
    most: float

    @classmethod
    def of(cls, sizes: Sequence[Size], thickness: float) -> Self:
        """For images of these sizes, whose thinnest class is about `thickness` pixels across."""
        width, height = median_low((w * h, w, h) for w, h in sizes)[1:]
        sides, usual = [math.sqrt(w * h) for w, h in sizes], math.sqrt(width * height)
        most = SIDE * max(thickness / THINNEST, 1)
        if usual > STRETCH * most:
            return cls(SIDE, SIDE, most, most)
        shrinking = max(usual / SIDE, 1)
        width, height = max(round(width / shrinking), 1), max(round(height / shrinking), 1)
        return cls(width, height, min(sides), min(max(sides), max(most, usual)))

    def places(self, size: Size) -> Iterator[Place]:
        side = min(max(math.sqrt(size[0] * size[1]), self.least), self.most)
        scale = side / math.sqrt(self.width * self.height)
        across, down = _spans(size[0], self.width * scale), _spans(size[1], self.height * scale)
        for (top, bottom, core_top, core_bottom), (left, right, core_left, core_right) in product(down, across):
            yield Place((left, top, right, bottom), (core_left, core_top, core_right, core_bottom))


def _spans(length: int, wanted: float) -> list[tuple[int, int, int, int]]:
    """Along one axis: where each tile begins and ends, and where its core does."""
    span = max(round(wanted), 1)
    if length <= STRETCH * span:
        return [(0, length, 0, length)]
    count = math.ceil((length - span) / max(span * (1 - OVERLAP), 1)) + 1
    starts = [index * (length - span) // (count - 1) for index in range(count)]
    cuts = [0, *((one + other + span) // 2 for one, other in pairwise(starts)), length]
    return [(start, start + span, *core) for start, core in zip(starts, pairwise(cuts), strict=True)]
