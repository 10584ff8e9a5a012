"""Long bursts, such as a video's frames. All of a frame's neighbours are alike, so no pair stands out but the whole."""

import torch
from torch import Tensor

from ssltk.inference.neighbours import connected, nearest

FEWEST, MEMBERS, OUTSIDERS = 6, 3, 5
MOST_FRAYED, WIDEST = 0.1, 1.25


def is_frayed(pairs: Tensor, others: Tensor, alike: Tensor) -> Tensor:
    """For each image, whether the chain that `pairs` put it in fades into images that are nearly as alike.

    A burst has an edge, and plain images of one kind have none. `alike` marks such among each one's `others`.
    """
    chains = torch.from_numpy(connected(len(others), pairs.numpy()))
    loose_ends = (alike & (chains[others] != chains[:, None])).sum(1)
    return (chains.bincount(loose_ends.float()) > MOST_FRAYED * chains.bincount(alike.sum(1).float()))[chains]


def isolation(features: Tensor, pairs: Tensor, device: torch.device | None = None) -> Tensor:
    """For each of `pairs` [pairs, 2], the mean step in its chain over the distance from there to the nearest outsiders.

    `features` are unit vectors. A chain of only a few images gets infinity. So does one of most of them, which is the
    collection itself. And so does one that is wider than its distance from the outsiders: that is a kind of thing.
    """
    firsts, chains, sizes = torch.from_numpy(connected(len(features), pairs.numpy())).unique(True, True, True)
    ratios = torch.full([len(sizes)], torch.inf)
    long = ((sizes >= FEWEST) & (2 * sizes <= len(features))).nonzero()[:, 0]
    owners = chains[pairs[:, 0]]
    if len(long):
        places = (sizes.cumsum(0) - sizes)[long, None] + sizes[long, None] * torch.arange(MEMBERS) // MEMBERS
        members = chains.argsort(stable=True)[places].flatten()
        cosines, found = nearest(features[firsts], features[members], min(OUTSIDERS + 1, len(sizes)), device)
        outside = (1 - cosines).masked_fill(found == chains[members, None], torch.nan).nanmean(1)
        steps = torch.cat([1 - features[some].prod(1).sum(1) for some in pairs.split(4096)])
        inside = owners.bincount(steps, len(sizes)) / owners.bincount(minlength=len(sizes))
        centres = torch.zeros(len(sizes), features.shape[1]).index_add_(0, chains, features)[long] / sizes[long, None]
        widths, gaps = 1 - centres.square().sum(1), outside.view(-1, MEMBERS).mean(1).clamp(min=1e-5)
        ratios[long] = (inside[long] / gaps).where(widths < WIDEST * gaps, torch.inf)
    return ratios[owners]
