"""An augmentation that brings photographs, paintings and drawings to one style."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssltk.contracts.context import Context
from ssltk.recipe.options import Share
from ssltk.views.photometric import _Sometimes
from ssltk.views.selecting import where_applied


class Sketch(_Sometimes):
    """Redraw the image as dark lines on white: there is ink wherever a pixel is darker than its surroundings."""

    def __init__(self, context: Context, *, p: Share = 0.4) -> None:
        super().__init__()
        self.p, self.radius = p, max(context.size // 32, 1)

    def apply(self, pixels: Tensor, parameters: dict[str, Tensor]) -> Tensor:  # type: ignore[override]
        return where_applied(parameters["applied"], self._redraw, pixels)

    def _redraw(self, pixels: Tensor) -> Tensor:
        grey = pixels.mean(1, keepdim=True)
        padded = F.pad(grey, [self.radius] * 4, mode="replicate")
        ink = (F.avg_pool2d(padded, 2 * self.radius + 1, stride=1) - grey).relu()
        # Four times the image's typical stroke is black, so that faint and bold images give the same drawing.
        black = 4 * ink.square().mean((1, 2, 3), keepdim=True).sqrt() + 1e-3
        return torch.cat([1 - (ink / black).clamp(max=1)] * pixels.shape[1], dim=1)
