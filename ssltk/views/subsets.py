"""Change only some images of a batch."""

from collections.abc import Callable

import torch
from torch import Tensor

from ssltk.hardware.devices import may_read


def per_image(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


def can_pick_rows(pixels: Tensor) -> bool:
    """Whether NumPy can see them. To learn which rows are chosen, the host would have to wait for a GPU."""
    return may_read(pixels) and pixels.dtype == torch.float32 and not pixels.requires_grad


def where_applied(applied: Tensor, change: Callable[..., Tensor], pixels: Tensor, *values: Tensor) -> Tensor:
    """`change(pixels, *values)` for the images where `applied` is 1. The others stay as they are."""
    if not can_pick_rows(pixels):
        return torch.where(per_image(applied) == 1, change(pixels, *values), pixels)
    rows = applied.nonzero()[:, 0]
    if len(rows) in (0, len(pixels)):
        return change(pixels, *values) if len(rows) else pixels
    changed, result = change(*(tensor.index_select(0, rows) for tensor in (pixels, *values))), pixels.clone()
    result.numpy()[rows.numpy()] = changed.float().numpy()  # NumPy copies whole rows, where torch goes value by value.
    return result


def span_of(amounts: Tensor, pixels: Tensor) -> slice:
    """Rows that hold every amount other than 0, for a change that does nothing at 0."""
    if not can_pick_rows(pixels):
        return slice(None)
    (rows,) = amounts.numpy().nonzero()
    return slice(rows[0], rows[-1] + 1) if len(rows) else slice(0)
