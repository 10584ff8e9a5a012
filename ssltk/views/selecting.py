"""Change only some images of a batch."""

from collections.abc import Callable

import torch
from torch import Tensor


def per_image(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


def can_pick_rows(pixels: Tensor) -> bool:
    """Whether NumPy can see them. To learn which rows are chosen, the host would have to wait for a GPU."""
    return pixels.is_cpu and pixels.dtype == torch.float32 and not pixels.requires_grad


def where_applied(applied: Tensor, change: Callable[..., Tensor], pixels: Tensor, *values: Tensor) -> Tensor:
    """`change(pixels, *values)` for the images where `applied` is 1. The others stay as they are."""
    if can_pick_rows(pixels):
        return where_needed(applied, change, pixels, *values)
    return torch.where(per_image(applied) == 1, change(pixels, *values), pixels)


def where_needed(amounts: Tensor, change: Callable[..., Tensor], pixels: Tensor, *values: Tensor) -> Tensor:
    """For a change that does nothing to an image whose amount is 0, so that leaving those out only saves time."""
    count = int(amounts.count_nonzero()) if can_pick_rows(pixels) else len(pixels)
    if count in (0, len(pixels)):
        return change(pixels, *values) if count else pixels
    rows = amounts.nonzero()[:, 0]
    changed, result = change(*(tensor.index_select(0, rows) for tensor in (pixels, *values))), pixels.clone()
    result.numpy()[rows.numpy()] = changed.float().numpy()  # NumPy copies whole rows, where torch goes value by value.
    return result
