"""Lower bounds on mutual information, for each image. S[i, j] scores image i's features against image j's map."""

import torch
import torch.nn.functional as F
from torch import Tensor


def jsd(positive: Tensor, negative: Tensor) -> Tensor:
    """-softplus(-S[i, i]) - softplus(S[i, j]), with one j for each i."""
    return -F.softplus(-positive) - F.softplus(negative)


def nce(positive: Tensor, scores: Tensor, allowed: Tensor) -> Tensor:
    """S[i, i] - logsumexp_j S[i, j], over the allowed j, which include i."""
    return positive - scores.masked_fill(~allowed, -torch.inf).logsumexp(-1)


def next_in_domain(domains: Tensor) -> Tensor:
    """For each image, the next one of the same domain, going round. An image alone in its domain gets itself."""
    ordered, order = domains.sort(stable=True)
    following = torch.arange(1, len(domains) + 1, device=domains.device)
    first, end = torch.searchsorted(ordered, ordered), torch.searchsorted(ordered, ordered, right=True)
    return torch.empty_like(order).scatter(0, order, order[torch.where(following < end, following, first)])
