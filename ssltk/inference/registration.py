"""How unlike two grey thumbnails are, once one has been turned, moved and stretched to lie on the other."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

ZOOMS, MOST_SHIFT, REFINEMENTS = (0.87, 1.15), 6, 4
IMAGES_AT_ONCE, PAIRS_AT_ONCE = 8, 256
_MIRRORS = [torch.diag(torch.tensor([x, y])) for y in (1.0, -1.0) for x in (1.0, -1.0)]
_POSES = torch.stack([*_MIRRORS, *(x.flip(0) for x in _MIRRORS), *(z * x for z in ZOOMS for x in _MIRRORS[:2])])


def detail(thumbnails: Tensor, finest: float = 0.8, coarsest: float = 4.0) -> Tensor:
    """A difference of Gaussians, whose widths are in pixels. It drops the lighting, which unrelated images share."""
    places = torch.arange(thumbnails.shape[-1]).float()
    fine, coarse = ((-((places[:, None] - places) / width).square() / 2).softmax(1) for width in (finest, coarsest))
    grey = thumbnails.float()
    return fine @ grey @ fine.T - coarse @ grey @ coarse.T


def searched(thumbnails: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
    """1 less the best correlation of each image with each of its `others` [images, k], over some poses and all shifts.

    The best ones come too, as affine maps [images, k, 2, 3] from places in the image to places in the other.
    """
    side = thumbnails.shape[-1]
    grids = F.affine_grid(F.pad(_POSES, (0, 1)), [len(_POSES), 1, side, side], align_corners=False)[:, ::2, ::2]
    grid, overlaps = rearrange(grids, "p h w c -> 1 p (h w) c"), _shifted(torch.ones(1, side, side))[0]
    correlations, best = torch.empty(others.shape), torch.empty_like(others)
    for rows in torch.arange(len(others)).split(IMAGES_AT_ONCE):
        posed = F.grid_sample(detail(thumbnails[others[rows].flatten()])[None], grid, align_corners=False)
        posed = rearrange(posed, "1 (b k) p x -> b (k p) x", b=len(rows))
        found = posed @ F.normalize(_shifted(detail(thumbnails[rows])), dim=2).mT
        found *= (posed.square() @ overlaps.T).add_(1e-3).rsqrt_()
        found = rearrange(found, "b (k p) s -> b k (p s)", p=len(_POSES))
        correlations[rows], best[rows] = found.amax(2), torch.from_numpy(found.numpy().argmax(2))  # torch's is slow.
    steps = (MOST_SHIFT - torch.arange(2 * MOST_SHIFT + 1)) * 2 / side
    shifts = torch.cartesian_prod(steps, steps).flip(1)
    maps = torch.cat([_POSES[:, None].expand(-1, len(shifts), 2, 2), _POSES[:, None] @ shifts[..., None]], dim=-1)
    return (1 - correlations), maps.flatten(0, 1)[best]


def refined(thumbnails: Tensor, pairs: Tensor, maps: Tensor) -> Tensor:
    """1 less the correlation of each of `pairs` [pairs, 2], after Lucas and Kanade's steps from its affine map."""
    side, distances = thumbnails.shape[-1], [torch.zeros(0)]
    places = F.pad(F.affine_grid(torch.eye(2, 3)[None], [1, 1, side, side], False).view(-1, 2), (0, 1), value=1)
    for some, affine in zip(pairs.split(PAIRS_AT_ONCE), maps.split(PAIRS_AT_ONCE), strict=True):
        fixed, moving = detail(thumbnails[some], finest=0.6).unbind(1)
        slopes = torch.stack(torch.gradient(fixed, spacing=2 / side, dim=(2, 1)), dim=1).flatten(2)
        jacobian, fixed, best = (slopes[:, :, None] * places.T).flatten(1, 2), fixed.flatten(1), torch.ones(len(some))
        for _ in range(REFINEMENTS + 1):
            grid = places @ affine.mT
            inside = (grid.abs().amax(2) < 1 - 1 / side).float()
            moved = F.grid_sample(moving[:, None], grid[:, None], align_corners=False).flatten(1)
            ours, theirs = F.normalize(fixed * inside), F.normalize(moved * inside)
            best = best.minimum((1 - (ours * theirs).sum(1)).where(inside.mean(1) > 0.4, 1))
            weighted = jacobian * (inside / (fixed * inside).norm(dim=1, keepdim=True).clamp(min=1e-3))[:, None]
            step = torch.linalg.solve(
                weighted @ weighted.mT + 0.1 * torch.eye(6), weighted @ (ours - theirs)[..., None]
            )
            affine = affine + affine[..., :2] @ step.view(-1, 2, 3)
        distances.append(best)
    return torch.cat(distances)


def _shifted(images: Tensor) -> Tensor:
    """[images, shifts, pixels]: every second pixel of each, with zeros beyond its edges."""
    side = images.shape[-1]
    windows = F.pad(images, (MOST_SHIFT,) * 4).unfold(1, side, 1).unfold(2, side, 1)[..., ::2, ::2]
    return rearrange(windows, "b y x h w -> b (y x) (h w)")
