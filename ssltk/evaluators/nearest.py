"""Exact search by cosine, in memory that does not grow with the bank."""

import torch
import torch.nn.functional as F
from torch import Tensor

QUERIES_AT_ONCE, ROWS_AT_ONCE = 1024, 4096


def cosines(bank: Tensor, queries: Tensor) -> Tensor:
    """[queries, bank], without a normalised copy of the bank."""
    return (F.normalize(queries) @ bank.T).div_(bank.norm(dim=1).clamp(min=1e-12))


def nearest(bank: Tensor, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The cosines and rows of each query's k nearest, the nearest first."""
    found = []
    for some in queries.split(QUERIES_AT_ONCE):
        values, rows = some.new_empty(len(some), 0), torch.empty(len(some), 0, dtype=torch.long)
        for start in range(0, len(bank), ROWS_AT_ONCE):
            part = bank[start : start + ROWS_AT_ONCE]
            best = cosines(part, some).topk(min(k, len(part)))
            values, rows = torch.cat([values, best.values], dim=1), torch.cat([rows, best.indices + start], dim=1)
            values, kept = values.topk(min(k, values.shape[1]))
            rows = rows.gather(1, kept)
        found.append((values, rows))
    return torch.cat([values for values, _ in found]), torch.cat([rows for _, rows in found])
