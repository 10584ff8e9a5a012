"""Read from each patch the classes of its 4 x 4 cells."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ssltk.contracts.evaluator import Tile

CELLS, HIDDEN, SURROUNDING_SHARE = 4, 192, 4


class PatchHead(nn.Module):
    """A small MLP on standardised patches, which `with_surroundings` has widened."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, mean: Tensor, deviation: Tensor, log_prior: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("deviation", deviation)
        self.hidden, self.output = nn.Linear(len(mean), HIDDEN), nn.Linear(HIDDEN, len(log_prior) * CELLS**2)
        with torch.no_grad():
            self.output.weight.zero_()
            self.output.bias.copy_(log_prior.repeat_interleave(CELLS**2))

    def forward(self, patches: Tensor) -> Tensor:
        """Logits [images, classes, 4 rows, 4 columns], from [images, rows, columns, dim]."""
        logits = self.of_standardised((with_surroundings(patches) - self.mean) / self.deviation)
        return rearrange(logits, "b h w (k i j) -> b k (h i) (w j)", i=CELLS, j=CELLS)

    def of_standardised(self, values: Tensor) -> Tensor:
        return self.output(F.gelu(self.hidden(values)))


def with_surroundings(patches: Tensor) -> Tensor:
    """Appends the mean over 3 x 3 patches of the last quarter of the values, which are the deepest stage's."""
    deepest = rearrange(patches[..., -patches.shape[-1] // SURROUNDING_SHARE :], "b h w c -> b c h w")
    means = F.avg_pool2d(deepest, 3, 1, 1, count_include_pad=False)
    return torch.cat([patches, rearrange(means, "b c h w -> b h w c")], dim=-1)


def shares_by_cell(tile: Tile, classes: int) -> Tensor:
    """[patches, classes, cells]: how much of each cell of each patch is of each class."""
    rows, columns = tile.patches.shape[:2]
    present = (tile.mask == torch.arange(classes)[:, None, None]).float()
    cells = F.adaptive_avg_pool2d(present, (rows * CELLS, columns * CELLS))
    return rearrange(cells, "k (h i) (w j) -> (h w) k (i j)", i=CELLS, j=CELLS).half()
