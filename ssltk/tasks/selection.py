"""Which images are most worth labelling: greedy coverage, as in MaxHerding (Bae, Noh and Sutherland, 2024)."""

import heapq

import torch
from torch import Tensor

from ssltk.inference.neighbours import nearest
from ssltk.tasks.graph import MOST_IMAGES, Graph, some_of

MOST_CHOSEN = 2500
MOST_CANDIDATES = 2 * MOST_CHOSEN


def choose(features: Tensor, rows: Tensor, doubts: Tensor, known: Tensor, count: int) -> list[int]:
    """`count` of the `rows` of `features`, which are like many doubtful images, and unlike the `known` and each other.

    `doubts` are from 0 to 1. Images are alike by their squared cosine, once the graph has tightened their clusters.
    """
    if len(rows) < 2:
        return rows.tolist()
    known = known[some_of(len(known), MOST_IMAGES // 2)]
    tightened = Graph(torch.cat([known, features[rows[some_of(len(rows), MOST_IMAGES - len(known))]]])).projection()
    rows = rows[some_of(len(rows), len(rows))]
    rows = rows[doubts[rows].argsort(descending=True, stable=True)[:MOST_CANDIDATES]]
    units, weights = tightened(features[rows]), doubts[rows].clamp(min=1e-6)
    likeness = (units @ units.T).clamp_(min=0).square_()
    covered = nearest(tightened(known), units, 1)[0][:, 0].clamp(min=0) ** 2 if len(known) else torch.zeros(len(rows))

    def gain(index: int) -> float:
        return float(weights[index] * ((likeness[index] - covered).clamp_(min=0) @ weights))

    # A gain only falls as others are chosen, so an old one is a bound, and few need computing again.
    queue, chosen = sorted((-gain(index), index) for index in range(len(rows))), list[int]()
    while queue and len(chosen) < count:
        _, index = heapq.heappop(queue)
        if (fresh := (-gain(index), index)) > min(queue[:1], default=fresh):
            heapq.heappush(queue, fresh)
        else:
            chosen.append(index)
            covered = covered.maximum(likeness[index])
    return rows[chosen].tolist()
