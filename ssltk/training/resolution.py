"""schedule.resolution: the early stages of a run see smaller views, which cost a fraction of the full ones."""

from collections.abc import Sequence

import torch.nn.functional as F

from ssltk.contracts.batch import View


def share_at(shares: Sequence[float], step: int, steps: int) -> float:
    """The stages are equally long. They are counted from the end, so that even the shortest run ends in the last."""
    return shares[-1 - (steps - 1 - step) * len(shares) // steps]


def reduced_side(side: int, share: float) -> int:
    return max(round(side * share), 1)


def reduced(views: dict[str, View], share: float) -> dict[str, View]:
    def reduce(view: View) -> View:
        side = reduced_side(view.pixels.shape[-1], share)
        return View(F.interpolate(view.pixels, side, mode="bilinear", antialias=True), view.parameters)

    return views if share == 1 else {name: reduce(view) for name, view in views.items()}
