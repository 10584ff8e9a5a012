"""AET's views (Zhang et al., 2019): an image and a projective warp of it."""

from typing import Annotated, Any

import torch
import torch.nn.functional as F
from einops import rearrange
from pydantic import Field, PositiveInt
from torch import Tensor

from ssltk.contracts.batch import Batch, Continuous, View
from ssltk.contracts.context import Context
from ssltk.contracts.views import Augmentation, Draws, ViewGenerator
from ssltk.views.draws import Interval, uniform
from ssltk.views.pipeline import Pipeline
from ssltk.views.rotations import MILD

HOMOGRAPHY = "warp.homography"
CORNERS = ((-1.0, -1.0), (1.0, -1.0), (1.0, 1.0), (-1.0, 1.0))


def homography(sources: Tensor, targets: Tensor) -> Tensor:
    """The 8 coefficients of the map that takes four points to four others. Both are [batch, 4, 2]."""
    points = F.pad(sources, (0, 1), value=1.0)
    blank = torch.zeros_like(points)
    across = torch.cat([points, blank, -targets[..., :1] * sources], dim=-1)
    down = torch.cat([blank, points, -targets[..., 1:] * sources], dim=-1)
    return torch.linalg.solve(torch.cat([across, down], dim=1), rearrange(targets, "b n xy -> b (xy n)"))


class Warp(Augmentation):
    """Scale the corners about the centre, cycle them by quarter turns, and shift each by up to `shift` of the side.

    "homography" holds the standardised coefficients of the map from the warped image to the original, where both run
    from -1 to 1.
    """

    predictable = {"homography": Continuous(8)}  # noqa: RUF012
    replayable = True
    mean: Tensor
    deviation: Tensor

    def __init__(
        self, context: Context, *, scale: Interval = (0.8, 1.2), shift: Annotated[float, Field(gt=0, le=0.2)] = 0.125
    ) -> None:
        super().__init__()
        self.scale, self.shift = scale, shift
        many = self._coefficients(10_000, torch.Generator().manual_seed(0))
        self.statistics = many.mean(0), many.std(0)  # Kept on the CPU, for the draws.
        self.register_buffer("mean", many.mean(0))
        self.register_buffer("deviation", many.std(0))

    def draw(self, batch: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        mean, deviation = self.statistics
        return {"homography": (self._coefficients(len(batch), generator) - mean) / deviation}

    def apply(self, pixels: Tensor, parameters: dict[str, Tensor]) -> Tensor:  # type: ignore[override]
        side = pixels.shape[-1]
        axis = (2 * torch.arange(side, device=pixels.device) + 1) / side - 1
        points = F.pad(torch.stack(torch.meshgrid(axis, axis, indexing="xy"), dim=-1), (0, 1), value=1.0)
        mapped = rearrange(points, "h w xy1 -> (h w) xy1") @ self.placement(parameters).mT
        grid = rearrange(mapped[..., :2] / mapped[..., 2:], "b (h w) xy -> b h w xy", h=side)
        return F.grid_sample(pixels, grid, align_corners=False).clamp_(0, 1)

    def placement(self, parameters: dict[str, Tensor]) -> Tensor:
        coefficients = F.pad(parameters["homography"] * self.deviation + self.mean, (0, 1), value=1.0)
        return rearrange(coefficients, "b (i j) -> b i j", i=3)

    def _coefficients(self, count: int, generator: torch.Generator) -> Tensor:
        corners = torch.tensor(CORNERS)
        cycled = corners[(torch.arange(4) + torch.randint(4, (count, 1), generator=generator)) % 4]
        moved = cycled * uniform(*self.scale, count, 1, 1, generator=generator)
        moved += uniform(-2 * self.shift, 2 * self.shift, count, 4, 2, generator=generator)
        return homography(moved, corners.expand(count, 4, 2))


class Projective(ViewGenerator):
    """One augmented copy, x1, and "warped", which is x1 after the `warp` augmentation with the options in `warp`."""

    replayable = True

    def __init__(
        self,
        context: Context,
        *,
        size: PositiveInt = 224,
        augmentations: dict[str, Any] = MILD,
        warp: dict[str, Any] = {},  # noqa: B006 - never changed
    ) -> None:
        super().__init__()
        assert context.build_augmentation is not None
        self.pipeline = Pipeline(context, augmentations, size)
        self.warp: Any = context.build_augmentation("warp", warp, context)
        self.sizes = {"x1": size, "warped": size}
        self.layouts = {"x1": self.pipeline.layout, "warped": self.pipeline.layout | {HOMOGRAPHY: Continuous(8)}}
        # One pass, so that BatchNorm's running statistics describe what training saw.
        self.groups = [["x1", "warped"]]

    def draw(self, batch: Batch, generator: torch.Generator) -> Draws:
        return self.pipeline.draw(batch, generator), self.warp.draw_own_rows(batch.pixels.shape[1:], batch, generator)

    def render(self, pixels: Tensor, draws: Draws) -> dict[str, View]:
        of_pipeline, of_warp = draws
        original = self.pipeline.render(pixels, of_pipeline)
        warped, placement = self.warp.apply(original.pixels, of_warp), self.warp.placement(of_warp)
        return {"x1": original, "warped": original.moved(warped, {HOMOGRAPHY: of_warp["homography"]}, placement)}
