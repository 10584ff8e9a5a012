"""Augmentations that change colours and sharpness."""

from typing import Annotated

import torch
from einops import rearrange
from pydantic import Field, PositiveInt
from torch import Tensor

from ssltk.contracts.batch import Batch, Continuous, Discrete
from ssltk.contracts.context import Context
from ssltk.contracts.views import Augmentation
from ssltk.errors import UserError
from ssltk.recipe.options import Share
from ssltk.views.draws import Interval, coin, uniform
from ssltk.views.separable import blurred
from ssltk.views.subsets import per_image, span_of, where_applied

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)


def luma(pixels: Tensor) -> Tensor:
    red, green, blue = pixels[:, :, None].unbind(1)
    return (0.2989 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def shift_hue(pixels: Tensor, turn: Tensor) -> Tensor:
    """Move round the HSV colour wheel, which keeps each pixel's largest and smallest channel."""
    red, green, blue = pixels[:, :, None].unbind(1)
    high, low = red.maximum(green).maximum(blue), red.minimum(green).minimum(blue)
    chroma = high - low
    # Red is at 0 sixths of the wheel and cyan at 3. The distance from red needs no branch; green - blue signs it.
    distance = (high - red).add_(green - low).add_(blue - low).div_(chroma.clamp(min=1e-12))
    sixths = distance.copysign_(green - blue).add_(6 * per_image(turn))
    away = sixths - rearrange(2 * torch.arange(3, device=pixels.device), "c -> c 1 1")
    away = away.sub_((away / 6).round_(), alpha=6).abs_()
    return torch.addcmul(high, away.sub_(1).clamp_(0, 1), chroma, value=-1).clamp_(min=0)


class _Sometimes(Augmentation):
    predictable = {"applied": Discrete(2)}  # noqa: RUF012
    moves_pixels = False
    replayable = True
    p: float

    def draw(self, batch: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        return {"applied": coin(self.p, len(batch), generator)}


class ColorJitter(_Sometimes):
    """Change brightness, contrast, saturation and hue by up to the given amounts, in a random order."""

    predictable = {"applied": Discrete(2), "offsets": Continuous(4)}  # noqa: RUF012
    needs_rgb = True

    def __init__(
        self,
        context: Context,
        *,
        p: Share = 0.8,
        brightness: Share = 0.4,
        contrast: Share = 0.4,
        saturation: Share = 0.4,
        hue: Annotated[float, Field(ge=0, le=0.5)] = 0.1,
    ) -> None:
        super().__init__()
        self.p, self.strengths = p, (brightness, contrast, saturation, hue)

    def draw(self, batch: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        """The offsets run from -1 to 1 over each change's range, and are 0 where nothing changes."""
        applied, strengths = coin(self.p, len(batch), generator), torch.tensor(self.strengths)
        offsets = uniform(-1, 1, len(batch), 4, generator=generator) * applied[:, None] * (strengths > 0)
        order = torch.rand(len(batch), 4, generator=generator).argsort(1)
        return {"applied": applied, "offsets": offsets, "amounts": offsets * strengths, "order": order}

    def apply(self, pixels: Tensor, parameters: dict[str, Tensor]) -> Tensor:  # type: ignore[override]
        # The changes other than hue are one formula, so each image can take its own at each of three rounds. The rounds
        # run before the hue and again after it, and an image sits out those that are on the wrong side for it.
        hue_at = (parameters["order"] == HUE).int().argmax(1)
        # Sorted like this, the images that take part in a round are neighbours, and can be changed where they lie.
        rows = hue_at.where(parameters["applied"] == 1, -1).argsort()
        pixels, order, amounts = (x.index_select(0, rows) for x in (pixels, parameters["order"], parameters["amounts"]))
        early = torch.arange(3, device=order.device) < hue_at[rows, None]
        blends = torch.where(early, order[:, :3], order[:, 1:])
        sizes = amounts.gather(1, blends)
        _blend_rounds(pixels, blends, sizes * early)
        if self.strengths[HUE]:
            some = span_of(amounts[:, HUE], pixels)
            pixels[some] = shift_hue(pixels[some], amounts[some, HUE])
        _blend_rounds(pixels, blends, sizes * ~early)
        return pixels.index_select(0, rows.argsort())


def _blend_rounds(pixels: Tensor, changes: Tensor, amounts: Tensor) -> None:
    """Move away from black (brightness), from the mean grey (contrast) or from each pixel's grey (saturation)."""
    factors = torch.stack([1 + amounts, amounts * (changes == CONTRAST), amounts * (changes == SATURATION)])
    for amount, factor in zip(amounts.T, factors.unbind(2), strict=True):
        some = span_of(amount, pixels)
        part, (own, of_mean, of_grey) = pixels[some], map(per_image, factor[:, some])
        grey = luma(part)
        mean = grey.mean((1, 2, 3), keepdim=True).mul_(of_mean)
        part.mul_(own).sub_(grey.mul_(of_grey).add_(mean)).clamp_(0, 1)


class Grayscale(_Sometimes):
    """Drop the colour."""

    needs_rgb = True

    def __init__(self, context: Context, *, p: Share = 0.2) -> None:
        super().__init__()
        self.p = p

    def apply(self, pixels: Tensor, parameters: dict[str, Tensor]) -> Tensor:  # type: ignore[override]
        return where_applied(parameters["applied"], lambda chosen: torch.cat([luma(chosen)] * 3, dim=1), pixels)


class Solarize(_Sometimes):
    """Invert the values from `threshold` up."""

    predictable = {}  # noqa: RUF012

    def __init__(self, context: Context, *, p: Share = 0.2, threshold: Share = 0.5) -> None:
        super().__init__()
        self.p, self.threshold = p, threshold

    def apply(self, pixels: Tensor, parameters: dict[str, Tensor]) -> Tensor:  # type: ignore[override]
        return where_applied(parameters["applied"], self._invert, pixels)

    def _invert(self, pixels: Tensor) -> Tensor:
        return pixels.clone().ge_(self.threshold).sub_(pixels).abs_()


class Blur(_Sometimes):
    """A Gaussian blur, with `sigma` in pixels. The kernel is a tenth of the side unless `kernel_size` is given."""

    predictable = {}  # noqa: RUF012

    def __init__(
        self, context: Context, *, p: Share = 0.5, sigma: Interval = (0.1, 2.0), kernel_size: PositiveInt | None = None
    ) -> None:
        super().__init__()
        self.p, self.sigma, self.kernel_size = p, sigma, kernel_size or max(context.size // 10 | 1, 3)
        if self.kernel_size % 2 == 0 or self.kernel_size // 2 >= context.size:
            raise UserError(f"kernel_size must be odd and under twice the view's side, not {self.kernel_size}.")

    def draw(self, batch: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        return {**super().draw(batch, generator), "sigma": uniform(*self.sigma, len(batch), generator=generator)}

    def apply(self, pixels: Tensor, parameters: dict[str, Tensor]) -> Tensor:  # type: ignore[override]
        return where_applied(parameters["applied"], self._blur, pixels, parameters["sigma"])

    def _blur(self, pixels: Tensor, sigma: Tensor) -> Tensor:
        return blurred(pixels, sigma, self.kernel_size).clamp_(0, 1)
