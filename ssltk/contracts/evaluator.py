"""The contract of an evaluator, and the cached features that it reads."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import torch
from torch import Tensor

from ssltk.contracts.context import Context

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Scores = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Tile:
    """An image that has a mask, or a part of a large one. All the tiles of an evaluation have one size."""

    patches: Tensor
    """[rows, columns, dim], float16: four of the encoder's stages, each layer-normalised. They cover the pixels."""
    pixels: Tensor
    """[channels, height, width]: uint8 for ordinary pictures, and otherwise float32 from 0 to 1."""
    mask: Tensor
    """[height, width], uint8: an index into `Features.mask_names`, or 255 to be ignored."""
    augmented: bool = False
    """Whether it is an enlarged part of the tile before it: to fit on, and never to score."""


@dataclass(frozen=True)
class Features:
    """One layer's vectors for a set of images. The fitting set and the scored set share their names and indices."""

    vectors: Tensor
    """[images, dim], float32."""
    labels: Tensor
    """[images]: an index into `class_names`, or -1."""
    domains: Tensor
    """[images]: an index into `domain_names`, or -1."""
    class_names: tuple[str, ...] = ()
    domain_names: tuple[str, ...] = ()
    label_sets: Tensor | None = None
    """[images, classes], int8: 1 present, 0 absent, -1 to be ignored. Only for data with several labels an image."""
    augmented: Tensor | None = None
    """[images, copies, dim]: the vectors of randomly cropped and flipped copies, if the evaluator asked for them."""
    groups: Tensor | None = None
    """[images]: a number that near-duplicates share, and images with one `data.columns.group`."""
    tiles: tuple[tuple[Tile, ...], ...] = ()
    """Each image's, for an evaluator that needs "masks"."""
    mask_names: tuple[str, ...] = ()
    unlabelled: "Features | None" = None
    """The other images, which have no label, if the evaluator asked for them."""

    def __len__(self) -> int:
        return len(self.vectors)

    def take(self, rows: Tensor) -> "Features":
        """The images that a mask or a list of indices selects."""
        if rows.dtype == torch.bool and rows.all():
            return self
        changes: dict[str, Any] = {name: value[rows] for name, value in vars(self).items() if isinstance(value, Tensor)}
        if self.tiles:
            changes["tiles"] = tuple(self.tiles[row] for row in torch.arange(len(self))[rows].tolist())
        return replace(self, **changes)

    def split(self, share: float = 0.1) -> tuple["Features", "Features"]:
        """A seeded split into the rest and `share` of the groups, or of the images if they are all one group."""
        _, groups = (torch.zeros(0) if self.groups is None else self.groups).unique(return_inverse=True)
        groups = groups if groups.any() else torch.arange(len(self))
        order = torch.randperm(int(groups.max()) + 1, generator=torch.Generator().manual_seed(0))
        held = torch.isin(groups, order[: max(1, round(share * len(order)))])
        return self.take(~held), self.take(held)

    def domain_masks(self) -> dict[str, Tensor]:
        """Each domain that has images here, with a mask of them."""
        masks = {name: self.domains == index for index, name in enumerate(self.domain_names)}
        return {name: mask for name, mask in masks.items() if mask.any()}

    def overall_and_by_domain(self, score: Callable[[Tensor], Scores]) -> Scores:
        """Call `score(mask)` for all the images, and for each domain's under "domains"."""
        everything = torch.ones(len(self), dtype=torch.bool)
        return {**score(everything), "domains": {name: score(mask) for name, mask in self.domain_masks().items()}}


class Evaluator:
    """Scores cached features. It is called for each layer and fold, and for each encoder that is compared."""

    needs: ClassVar[Literal["labels", "label_sets", "domains", "masks"] | None] = None
    """Images without this are left out. If too few have it, the evaluator is skipped with a notice."""
    higher_is_better: ClassVar[bool] = True
    """Of the headline, for the verdict."""
    wants_unlabelled: ClassVar[bool] = False
    """Whether it reads `train.unlabelled`."""
    train_copies: int = 0
    """How many augmented copies it wants of each image that it fits on."""
    val_copies: int = 0
    """How many augmented copies it wants of each image that it scores."""

    def __init__(self, context: Context | None = None) -> None:
        pass

    def score(self, train: Features, val: Features) -> Scores:
        """Numbers by name, the headline first; optionally "settings", "notes" (sentences) and "domains".

        Without "domains", it is called again with each domain's share of `val`. For the verdict it may add, for each
        image of `val`, "predictions" (class indices) or "per_image" (numbers whose mean is the headline, NaN for an
        image left out). With neither, it is called again on parts of `val`, to see how much the headline varies.
        """
        raise NotImplementedError

    def figure(self, train: Features, val: Features) -> "Figure | None":
        """Optionally, a matplotlib figure for the report."""
        return None
