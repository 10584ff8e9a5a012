"""Augmentations for any number of bands, as from satellites and microscopes."""

from typing import Annotated

import torch
from einops import rearrange
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from ssltk.contracts.batch import Batch, Continuous, Discrete
from ssltk.contracts.context import Context
from ssltk.contracts.views import Augmentation
from ssltk.recipe.options import Share
from ssltk.views.draws import coin, uniform
from ssltk.views.subsets import per_image

NOISE_VALUES = 1 << 20


class Gain(Augmentation):
    """Multiply the whole image by up to 1 ± `overall`, and each band by up to 1 ± `per_band`."""

    predictable = {"applied": Discrete(2), "offset": Continuous(1)}  # noqa: RUF012
    moves_pixels = False
    replayable = True

    def __init__(self, context: Context, *, p: Share = 0.8, overall: Share = 0.2, per_band: Share = 0.1) -> None:
        super().__init__()
        self.p, self.overall, self.per_band = p, overall, per_band

    def draw(self, batch: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        """The offset runs from -1 to 1 over the range of the overall gain."""
        count, bands = batch.pixels.shape[:2]
        applied = coin(self.p, count, generator)
        offsets = uniform(-1, 1, count, 1 + bands, generator=generator) * applied[:, None]
        gains = (1 + self.overall * offsets[:, :1]) * (1 + self.per_band * offsets[:, 1:])
        return {"applied": applied, "offset": offsets[:, :1], "gains": gains}

    def apply(self, pixels: Tensor, parameters: dict[str, Tensor]) -> Tensor:  # type: ignore[override]
        return (pixels * rearrange(parameters["gains"], "b c -> b c 1 1")).clamp_(0, 1)


class Noise(Augmentation):
    """Add Gaussian noise to every value, with a standard deviation of up to `sigma` of the range."""

    predictable = {"applied": Discrete(2)}  # noqa: RUF012
    moves_pixels = False
    replayable = True
    table: Tensor

    def __init__(self, context: Context, *, p: Share = 0.5, sigma: NonNegativeFloat = 0.05) -> None:
        super().__init__()
        self.p, self.sigma = p, sigma
        # Drawing every value on the host would take longer than the step. Each row of pixels reads a stretch of a fixed
        # table instead, and each image draws where its first row starts and how far apart the others lie.
        table = torch.randn(NOISE_VALUES, generator=torch.Generator().manual_seed(0))
        self.register_buffer("table", table, persistent=False)

    def draw(self, batch: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        applied = coin(self.p, len(batch), generator)
        sigma = uniform(0, self.sigma, len(batch), generator=generator) * applied
        start, stride = torch.randint(NOISE_VALUES, (2, len(batch)), generator=generator)
        return {"applied": applied, "sigma": sigma, "start": start, "stride": stride}

    def apply(self, pixels: Tensor, parameters: dict[str, Tensor]) -> Tensor:  # type: ignore[override]
        stretches = self.table.unfold(0, pixels.shape[-1], 1)
        rows = torch.arange(pixels.shape[1] * pixels.shape[2], device=pixels.device)
        starts = (parameters["start"][:, None] + parameters["stride"][:, None] * rows) % len(stretches)
        noise = stretches.index_select(0, starts.flatten()).view(pixels.shape)
        return torch.addcmul(pixels, noise, per_image(parameters["sigma"])).clamp_(0, 1)


class DropBands(Augmentation):
    """Set each band to 0 with probability `share`. At least one band is dropped, and at least one is kept."""

    predictable = {"applied": Discrete(2)}  # noqa: RUF012
    moves_pixels = False
    replayable = True

    def __init__(self, context: Context, *, p: Share = 0.5, share: Annotated[float, Field(ge=0, lt=1)] = 0.1) -> None:
        super().__init__()
        self.p, self.share = p, share

    def draw(self, batch: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        count, bands = batch.pixels.shape[:2]
        applied, luck = coin(self.p, count, generator), torch.rand(count, bands, generator=generator)
        dropped = (luck < self.share) | (luck == luck.amin(1, keepdim=True))
        dropped &= (luck < luck.amax(1, keepdim=True)) & (applied[:, None] == 1)
        return {"applied": applied, "kept": (~dropped).float()}

    def apply(self, pixels: Tensor, parameters: dict[str, Tensor]) -> Tensor:  # type: ignore[override]
        return pixels * rearrange(parameters["kept"], "b c -> b c 1 1")
