"""Feature distillation from a frozen teacher: the head, and the loss of the constraint of the same name."""

from collections.abc import Iterable, Sequence
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from ssltk import console
from ssltk.contracts.batch import Batch, to_floats
from ssltk.contracts.context import Context
from ssltk.contracts.step import Step
from ssltk.contracts.terms import Criterion, Head
from ssltk.data.bands import Bands
from ssltk.data.units import SMALLER_IN_ANOTHER_TYPE
from ssltk.errors import UserError
from ssltk.hardware import distributed
from ssltk.hardware.devices import may_read
from ssltk.hardware.precision import autocast
from ssltk.heads.siamese import ViewNames, chosen_views
from ssltk.layers import Frozen, cosine_distance
from ssltk.recipe.options import Share

Channels = Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)]
IMAGES_AT_ONCE_ON_A_CPU = 8


class Teacher(nn.Module):
    """A frozen encoder that takes a set's pixels at any size, and is shown them at its own size and in its channels."""

    channels: Tensor
    scaling: Tensor | None

    def __init__(self, context: Context, name: str, size: int | None, channels: Sequence[int] | None) -> None:
        super().__init__()
        assert context.load_encoder is not None
        encoder = context.load_encoder(name, size, None)  # As it was trained: filters fitted to new bands know nothing.
        own, ours = (Bands.from_json(x) for x in (encoder.extras.get("bands"), context.bands))
        scaling = None
        if own.ranges and context.bands and own.stored == ours.stored:
            channels = _own_bands(name, own, ours, channels)
            scaling = _to_own_range(own, ours, channels)
        shown = _shown_channels(name, getattr(encoder, "channels", context.channels), context.channels, channels)
        self.register_buffer("scaling", scaling, persistent=False)
        self.encoder, self.size = Frozen(encoder), encoder.size
        self.register_buffer("channels", torch.tensor(shown), persistent=False)
        self.feature_dim = self(torch.zeros(1, context.channels, 1, 1)).shape[1]

    @torch.no_grad()
    def forward(self, pixels: Tensor) -> Tensor:
        parts = pixels.split(IMAGES_AT_ONCE_ON_A_CPU) if may_read(pixels) else [pixels]  # To stay within its cache.
        return torch.cat([self.encoder(self._framed(part))["features"] for part in parts])

    def _framed(self, pixels: Tensor) -> Tensor:
        pixels = pixels.index_select(1, self.channels)
        if self.scaling is not None:
            pixels = (pixels * self.scaling[0] + self.scaling[1]).clamp(0, 1)
        if pixels.shape[-1] == self.size:
            return pixels
        return F.interpolate(pixels, self.size, mode="bicubic", antialias=True).clamp(0, 1)


def _own_bands(name: str, own: Bands, ours: Bands, chosen: Sequence[int] | None) -> Sequence[int]:
    """Where the stored bands that it was trained on lie among the run's channels."""
    if not set(own.channels) <= set(ours.channels):
        raise UserError(
            f"the teacher {name} was trained on the bands {list(own.channels)}, and the images are read as "
            f"{list(ours.channels)}. Set data.channels to a list that has the teacher's."
        )
    places = [ours.channels.index(band) for band in own.channels] * (own.count // len(own.channels))
    if chosen is not None and list(chosen) != places and len(ours.channels) > 1:
        raise UserError(f"the teacher {name} was trained on the channels {places}. Leave the option channels out.")
    return places


def _to_own_range(own: Bands, ours: Bands, places: Sequence[int]) -> Tensor | None:
    """[2, channels, 1, 1]: a factor and a shift. A range in other units is taken to be the teacher's, converted."""
    ranges = ours.ranges or ((0.0, 255.0),) * ours.count
    (low, high), (own_low, own_high) = torch.tensor([ranges[x] for x in places]).T, torch.tensor(own.ranges).T
    scaling = torch.stack([high - low, low - own_low]) / (own_high - own_low)
    same_units = 1 / SMALLER_IN_ANOTHER_TYPE < scaling[0].median() < SMALLER_IN_ANOTHER_TYPE
    return scaling[..., None, None] if same_units else None


def _shown_channels(name: str, takes: int, has: int, chosen: Sequence[int] | None) -> Sequence[int]:
    if chosen is None and has in (takes, 1):
        return [band % has for band in range(takes)]  # One band is a grey picture.
    if chosen is None or len(chosen) != takes or max(chosen) >= has:
        colours = " (red, green and blue, in that order)" if takes == 3 else ""
        raise UserError(
            f"the teacher {name} takes {takes} channels, and the images have {has}. Set channels to a list of the "
            f"{takes} that it should see{colours}, each from 0 to {has - 1}. The student still sees them all."
        )
    return chosen


def whitening(features: Tensor, share: float) -> Tensor:
    """For centred unit features, the matrix that raises each singular value to 1 - share, so that weak ones count."""
    unit = F.normalize(features - features.mean(0)).cpu()  # Not every device has an SVD.
    _, values, right = torch.linalg.svd(unit.double(), full_matrices=False)
    gains = torch.where(values > 1e-4 * values[0], values**-share, 0)  # What is below that is rounding.
    return (right.T * gains @ right).to(features)


class Distillation(Criterion):
    """D(a linear map of the student's features, the teacher's features less their mean)."""

    targets: Tensor | None
    centre: Tensor | None
    whitening: Tensor

    def __init__(
        self,
        context: Context,
        *,
        teacher: str = "vit_small_patch14_dinov2.lvd142m",
        size: PositiveInt | None = None,
        channels: Channels | None = None,
        once: bool = True,
        whiten: Share = 0.5,
        views: ViewNames = ("x1",),
    ) -> None:
        super().__init__()
        self.teacher = Teacher(context, teacher, size, channels)
        self.translator = nn.Linear(context.feature_dim, self.teacher.feature_dim)
        self.once, self.views, self.images = once, chosen_views(context, views), context.images
        self.whiten = whiten
        for name in ("targets", "centre", "whitening"):
            self.register_buffer(name, None, persistent=False)

    def prepare(self, batches: Iterable[Batch]) -> None:
        if not self.once:
            return
        parts = []
        with console.progress("teacher", self.images) as advance:
            for turn, batch in enumerate(batches):
                if distributed.is_own_turn(turn):
                    parts.append(self.teacher(to_floats(batch.pixels)).float())
                else:
                    parts.append(torch.zeros(len(batch), self.teacher.feature_dim, device=batch.pixels.device))
                advance(len(batch))
        features = distributed.total(torch.cat(parts))
        self._fit(features)
        self.targets = self._whitened(features)

    def calibrate(self, batches: Iterable[Batch]) -> None:
        if self.targets is None:
            self._fit(torch.cat([self.teacher(to_floats(batch.pixels)).float() for batch in batches]))

    def forward(self, step: Step) -> Tensor:
        losses = [cosine_distance(self.translator(step.features(x)), self._target(step, x)).mean() for x in self.views]
        return torch.stack(losses).mean()

    def _target(self, step: Step, view: str) -> Tensor:
        if self.targets is not None and step.indices is not None:
            return self.targets[step.indices]
        features = step.run(self.teacher, step.views[view].pixels)
        return features - step.gather(features).mean(0) if self.centre is None else self._whitened(features)

    def _fit(self, features: Tensor) -> None:
        self.centre, self.whitening = features.mean(0), whitening(features, self.whiten)

    def _whitened(self, features: Tensor) -> Tensor:
        assert self.centre is not None
        with autocast(features.device, torch.float32):
            return F.normalize(features.float() - self.centre) @ self.whitening


class Distill(Distillation, Head):
    """Match the features of a frozen `teacher`: a timm model, a run or an export, which sees images of side `size`.

    If the set is cached, the teacher sees each whole image `once`, and otherwise the student's `views` at each step.
    Its features are whitened by the share `whiten`. `channels` lists the bands that a teacher of pictures is shown.
    """

    replayable = True
