"""Retrieval: each scored image is a query into the training images."""

import torch
from pydantic import PositiveInt
from torch import Tensor

from ssltk.contracts.context import Context
from ssltk.contracts.evaluator import Evaluator, Features, Scores
from ssltk.inference.neighbours import cosines

SCORES_AT_ONCE = 1 << 22


class Retrieval(Evaluator):
    """Precision at `k`, mAP over the whole ranking, and the share of the `k` nearest from the query's own domain.

    At most `queries` images are used as queries, since each needs the whole bank sorted.
    """

    needs = "labels"

    def __init__(self, context: Context, *, k: PositiveInt = 10, queries: PositiveInt = 2000) -> None:
        self.k, self.queries, self.device = k, queries, context.device

    def score(self, train: Features, val: Features) -> Scores:
        per_image = torch.full((len(val),), torch.nan, dtype=torch.float64)
        chosen = torch.randperm(len(val), generator=torch.Generator().manual_seed(0))[: self.queries].sort().values
        val = val.take(chosen)
        k = min(self.k, len(train))
        bank, blocks = train.vectors.to(self.device), torch.arange(len(val)).split(SCORES_AT_ONCE // len(train) + 1)
        parts = [_rank(train, bank, val.take(rows), k) for rows in blocks]
        values = dict(zip(("precision", "map", "own_domain"), torch.cat(parts).T, strict=True))
        if len(train.domain_masks()) < 2:
            del values["own_domain"]
        scores = val.overall_and_by_domain(
            lambda mask: {name: value[mask].mean().item() for name, value in values.items()}
        )
        per_image[chosen] = values["precision"]
        return {**scores, "per_image": per_image.tolist(), "settings": {"k": k, "queries": len(val)}}


def _rank(bank: Features, vectors: Tensor, queries: Features, k: int) -> Tensor:
    """`vectors` are the bank's, on the device."""
    order = cosines(vectors, queries.vectors.to(vectors.device)).argsort(dim=1, descending=True).cpu()
    relevant = (bank.labels[order] == queries.labels[:, None]).float()
    precisions = relevant.cumsum(1) / torch.arange(1, len(bank) + 1)
    average = (precisions * relevant).sum(1) / relevant.sum(1).clamp(min=1)
    own_domain = (bank.domains[order[:, :k]] == queries.domains[:, None]).float().mean(1)
    return torch.stack([precisions[:, k - 1], average, own_domain], dim=1).double()
