"""Images on their way from the data to the encoder."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ssltk.errors import UserError
from ssltk.hardware.devices import moved


@dataclass(frozen=True)
class Batch:
    """One process's images, each stretched to the same square canvas."""

    pixels: Tensor
    """[batch, channels, canvas, canvas]: uint8 for ordinary pictures, and otherwise float32 from 0 to 1."""
    aspect: Tensor
    """[batch], on the CPU: each image's width over its height before it was stretched."""
    labels: Tensor
    """[batch]: an index into `Context.classes`, or -1."""
    domains: Tensor
    """[batch]: an index into `Context.domains`, or -1."""
    indices: Tensor | None = None
    """[batch]: each image's place in a cached set."""

    def __len__(self) -> int:
        return len(self.aspect)

    @classmethod
    def of(cls, pixels: Tensor) -> "Batch":
        """Square images with no labels or domains."""
        nothing = torch.full((len(pixels),), -1, device=pixels.device)
        return cls(pixels, torch.ones(len(pixels)), nothing, nothing)

    def take(self, rows: Tensor) -> "Batch":
        """The images at some indices, which are on the CPU."""
        there = moved(rows, self.pixels.device)
        pixels = self.pixels.permute(0, 2, 3, 1).index_select(0, there).permute(0, 3, 1, 2)  # Whole rows, as stored.
        indices = None if self.indices is None else self.indices[there]
        return Batch(pixels, self.aspect[rows], self.labels[there], self.domains[there], indices)

    def to(self, device: torch.device) -> "Batch":
        return self._changed(lambda tensor: moved(tensor, device))

    def pin_memory(self) -> "Batch":
        """What a DataLoader's pinning thread calls."""
        return self._changed(Tensor.pin_memory)

    def _changed(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        indices = None if self.indices is None else change(self.indices)
        return Batch(change(self.pixels), self.aspect, change(self.labels), change(self.domains), indices)


def to_floats(pixels: Tensor) -> Tensor:
    """Stored pixels as a contiguous float32 copy, from 0 to 1."""
    floats = pixels.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    return floats.div_(255) if pixels.dtype == torch.uint8 else floats


@dataclass(frozen=True)
class View:
    """One transformed copy of a batch."""

    pixels: Tensor
    """[batch, channels, size, size], float32 from 0 to 1."""
    parameters: dict[str, Tensor] = field(default_factory=dict)
    """What was drawn for each image, under "<augmentation>.<parameter>"."""
    mask: Tensor | None = None
    """[batch, patches], bool: the patches that the encoder does not see, row by row."""
    keep: int | None = None
    """If set, hidden patches are dropped, and each image must keep exactly this many. Otherwise they are replaced."""
    placement: Tensor | None = None
    """[batch, 3, 3], if known: the homography from a point (x, y, 1) here to the image. Both run from -1 to 1."""

    def masked(self, mask: Tensor, keep: int | None = None) -> "View":
        return replace(self, mask=mask, keep=keep)

    def moved(self, pixels: Tensor, parameters: dict[str, Tensor], placement: Tensor | None) -> "View":
        """A view made from this one, with further `parameters`. `placement` leads from the new pixels to these."""
        known = None if self.placement is None or placement is None else self.placement @ placement
        return View(pixels, self.parameters | parameters, placement=known)

    def grid_in(self, other: "View", rows: int, columns: int) -> Tensor:
        """[batch, rows, columns, 2]: where the centres of this view's patches lie in the other, for `grid_sample`.

        The other view does not show a patch whose x or y is beyond -1 or 1.
        """
        if self.placement is None or other.placement is None:
            raise UserError(
                "needs to know where each view lies in its image. Give the view a placement, and each augmentation "
                "either a placement method or moves_pixels = False."
            )
        first, second, third = other.placement.unbind(2)
        # The adjugate serves a homography as its inverse, and unlike torch's inverse it never waits for the device.
        back = torch.stack([second.cross(third, dim=1), third.cross(first, dim=1), first.cross(second, dim=1)], dim=1)
        xs, ys = ((2 * torch.arange(count, device=back.device) + 1) / count - 1 for count in (columns, rows))
        centres = F.pad(torch.stack(torch.meshgrid(xs, ys, indexing="xy"), dim=-1), (0, 1), value=1.0)
        points = torch.einsum("bij,hwj->bhwi", back @ self.placement, centres)
        return points[..., :2] / points[..., 2:]


@dataclass(frozen=True)
class Continuous:
    """A predictable parameter of shape [batch, size], with values of the order of 1."""

    size: int


@dataclass(frozen=True)
class Discrete:
    """A predictable parameter of shape [batch], holding integers below `size`."""

    size: int


Layout = dict[str, Continuous | Discrete]
