"""A set's channels and depth: which stored bands reach the encoder, and the values that map to 0 and 1."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ssltk import console
from ssltk.data import decoder, survey
from ssltk.data.ranges import estimate_ranges
from ssltk.data.raster import Raster, Unreadable
from ssltk.data.records import Content
from ssltk.data.resize import Pixels
from ssltk.data.sources import Source
from ssltk.errors import OptionError, UserError
from ssltk.recipe import settings


@dataclass(frozen=True)
class Bands:
    """Without `ranges`, images become 8-bit RGB, and a deep one among them is scaled by itself."""

    stored: int = 3
    """How many bands an image has, not counting transparency."""
    dtype: str = "uint8"
    channels: tuple[int, ...] = (0, 1, 2)
    """The bands that are used, in order. A single one is repeated three times."""
    ranges: tuple[tuple[float, float], ...] | None = None
    """For each of `channels`, the stored values that become 0 and 1."""
    alpha_is_band: bool = False
    pages_are_bands: bool = False
    per_image: bool = False
    """Whether scaling each image by itself was asked for, and so holds for any other set too."""

    @property
    def count(self) -> int:
        """How many channels the encoder gets."""
        return len(self.channels) if len(self.channels) > 1 else 3

    @property
    def pixel_type(self) -> type[np.generic]:
        return np.float32 if self.ranges else np.uint8

    def as_json(self) -> dict[str, Any]:
        ranges = self.ranges and [list(pair) for pair in self.ranges]
        return asdict(self) | {"channels": list(self.channels), "ranges": ranges}

    @classmethod
    def from_json(cls, entries: dict[str, Any] | None) -> Self:
        """Format 1 recorded nothing, and scaled each image by itself."""
        if not entries:
            return cls(per_image=True)
        ranges = entries["ranges"] and tuple((float(low), float(high)) for low, high in entries["ranges"])
        return replace(cls(**entries), channels=tuple(entries["channels"]), ranges=ranges)

    def load(self, content: Content, side: int | None = None) -> Pixels:
        """8-bit RGB or, with ranges, float32 [height, width, channels] from 0 to 1, where one band stays one."""
        image = decoder.read(content, side, self.pages_are_bands, self.alpha_is_band)
        if not self.ranges:
            if not isinstance(image, Raster):
                return image
            return (image.as_shown() if self.per_image else image).as_rgb()
        raster = image if isinstance(image, Raster) else Raster(np.asarray(image))
        return self.scale(replace(raster, alpha=False) if self.alpha_is_band else raster)

    def scale(self, raster: Raster) -> np.ndarray:
        """Values outside the range are clipped, nodata is 0, and what is transparent is 1."""
        stored = raster.values.shape[2] - raster.alpha
        pictures = {stored, self.stored} <= {1, 3}
        if stored != self.stored and not pictures:
            raise Unreadable(f"it has {stored} band{'s' * (stored > 1)}, where the set has {self.stored}")
        low, span = self._low_and_span
        if pictures and raster.values.dtype == np.uint8 and self.dtype != "uint8":
            low, span = np.zeros(1), np.full(1, 255.0)
        elif pictures and raster.values.dtype != np.uint8 and self.dtype == "uint8":
            raster = Raster(np.asarray(raster.as_rgb()))
        chosen = Raster(self._choose(raster.values, stored), nodata=raster.nodata)
        exact = np.result_type(chosen.values.dtype, np.float32)  # float32 cannot tell large integers apart.
        with np.errstate(over="ignore", invalid="ignore"):
            scaled = np.subtract(chosen.values, low.astype(exact), order="C")
            scaled /= span.astype(exact)
        if (missing := chosen.missing()) is not None:
            np.copyto(scaled, 0, where=missing)
        scaled = scaled.clip(0, 1, out=scaled).astype(np.float32, copy=False)
        return 1 + (scaled - 1) * raster.opacity() if raster.alpha else scaled

    def picture(self, pixels: Tensor) -> Tensor:
        """For people to look at: uint8 [3, height, width] from [channels, height, width], or a batch of them.

        Up to four channels show their first three. More show the means of their last, middle and first third.
        """
        if pixels.dtype == torch.uint8:
            return pixels
        count = pixels.shape[-3]
        if count > 4:
            shown = torch.stack([third.mean(-3) for third in pixels.tensor_split(3, -3)[::-1]], -3)
        else:
            shown = pixels[..., [min(channel, count - 1) for channel in range(3)], :, :]
        return (shown.clamp(0, 1) * 255).round().to(torch.uint8)

    def __str__(self) -> str:
        if not self.ranges:
            return "8-bit RGB, each deeper image scaled by itself" if self.per_image else "8-bit RGB"
        used = len(self.channels)
        if self.channels == tuple(range(self.stored)):
            text = "grey" if used == 1 else f"{used} channels"
        else:
            listed = ", ".join(map(str, self.channels)) if used <= 8 else f"({used})"
            text = f"channel{'s' * (used > 1)} {listed} of {self.stored}"
        spans = [f"{low:.6g} to {high:.6g}" for low, high in self.ranges]
        if len(set(spans)) == 1:
            spans = spans[:1]
        elif used > 4:
            spans = [*spans[:2], "...", spans[-1]]
        return f"{text}{' in pages' if self.pages_are_bands else ''}, {self.dtype}, from {', '.join(spans)}"

    @cached_property
    def _low_and_span(self) -> tuple[np.ndarray, np.ndarray]:
        low, high = np.array(self.ranges).T
        return low, high - low

    def _choose(self, values: np.ndarray, stored: int) -> np.ndarray:
        if stored == 1:
            return values[..., :1]
        if self.stored == 1 or self.channels == tuple(range(stored)):  # Colour in a grey set stays colour.
            return values[..., :stored]
        return values[..., list(self.channels)]


RGB = Bands()


def choose_bands(source: Source, data: settings.Data) -> Bands:
    """What `data` says, and otherwise what a sample of the set has."""
    if data.range == "image":
        if data.channels:
            raise OptionError("data.channels", 'data.range = "image" makes 8-bit RGB of every image. Give only one.')
        return Bands(per_image=True)
    seen = survey.spread(source)
    if not seen:
        return RGB  # Decoding will say what is wrong with each.
    if not all(header.is_picture for _, header in seen):
        seen = survey.spread(source, survey.SEARCH)
    seen, pages = survey.with_pages(seen, data.channels)
    alpha = survey.alpha_is_band(seen, data.channels)
    kinds = [(header.bands - (header.alpha and not alpha), header.dtype) for _, header in seen]
    stored, dtype = survey.usual_kind(kinds)
    channels = data.channels or tuple(range(stored))
    if max(channels) >= stored:
        problem = f"there is no band {max(channels)}: the images have {stored}, which are counted from 0."
        raise OptionError("data.channels", problem)
    if data.range:
        ranges = _given_ranges(data.range, len(channels))
    elif dtype != "uint8":
        fitting = (1, 3) if stored in (1, 3) else (stored,)
        deep = [x for (x, _), (count, kind) in zip(seen, kinds, strict=True) if count in fitting and kind != "uint8"]
        ranges = estimate_ranges(survey.measurements(deep, channels, pages, alpha), picture=stored in (1, 3))
    elif stored == 3 and channels == RGB.channels and not pages:
        return RGB
    else:
        ranges = ((0.0, 255.0),) * len(channels)
    return Bands(stored, dtype, channels, ranges, alpha, pages)


def bands_for(recorded: Bands, source: Source) -> Bands:
    """How a model that was trained with `recorded` reads a set.

    A model of ordinary pictures has no range of its own, so a deep grey or colour set is given one.
    """
    if recorded != RGB:
        return recorded
    found = choose_bands(source, settings.Data())
    if found.stored not in (1, 3) and not (found.alpha_is_band and found.stored in (2, 4)):
        raise UserError(f"{source.name} has {found.stored} bands, and this model takes grey or colour pictures.")
    if found.alpha_is_band:
        console.say("note", f"this model takes pictures, so the last band of {source.name} is left out")
        return choose_bands(source, settings.Data(channels=tuple(range(found.stored - 1))))
    if found != RGB:
        console.say("bands", f"{source.name}: {found}")
    return found


def _given_ranges(given: Any, count: int) -> tuple[tuple[float, float], ...]:
    pairs = tuple(given) if isinstance(given[0], Sequence) else (given,) * count
    if len(pairs) != count:
        raise OptionError("data.range", f"give one [low, high], or one for each of {count} channels, not {len(pairs)}.")
    if not all(-np.inf < low < high < np.inf for low, high in pairs):
        raise OptionError("data.range", "each range is [low, high], with low below high.")
    return tuple((float(low), float(high)) for low, high in pairs)
