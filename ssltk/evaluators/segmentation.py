"""The segmenter that `ssltk segment` ships, as a score of the patches."""

import numpy as np
import torch
from torch import Tensor

from ssltk.contracts.context import Context
from ssltk.contracts.evaluator import Evaluator, Features, Scores, Tile
from ssltk.tasks.segmenter import Segmenter, fit_segmenter, ious


class Segmentation(Evaluator):
    """Mean IoU, over the classes that the scored masks have, of the segmenter that `ssltk segment` would fit."""

    needs = "masks"

    def __init__(self, context: Context) -> None:
        self.device = context.device
        # The verdict scores many parts of val, which must not cost a fit each.
        self._fits: dict[tuple[tuple[Tile, ...], ...], tuple[Segmenter, dict[Tile, Tensor]]] = {}

    def score(self, train: Features, val: Features) -> Scores:
        classes = len(train.mask_names)
        if train.tiles not in self._fits:
            groups = np.arange(len(train)) if train.groups is None else train.groups.numpy()
            self._fits[train.tiles] = fit_segmenter(train.tiles, groups, classes, self.device).segmenter, {}
        segmenter, confusions = self._fits[train.tiles]
        tiles = [tile for image in val.tiles for tile in image if not tile.augmented]
        confusions |= {tile: segmenter.confusion(tile) for tile in tiles if tile not in confusions}
        found = ious(torch.stack([confusions[tile] for tile in tiles]).sum(0))
        return {"miou": found.nanmean().item(), "iou": dict(zip(train.mask_names, found.tolist(), strict=True))}
