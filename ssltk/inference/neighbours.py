"""Which images are near each other: search by cosine, and the one meaning of a copy."""

import math
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from ssltk.hardware.devices import within_memory
from ssltk.hardware.precision import without_tf32
from ssltk.inference.features import FeatureTable

ROWS_AT_ONCE, ROWS_FOR_EACH_QUERY, TIMES_ON_A_GPU = 4096, 4, 4
CELL, CELLS_SEARCHED, MOST_IN_A_CELL = 512, 8, 4096


def cosines(bank: Tensor, queries: Tensor) -> Tensor:
    """[queries, bank], without a normalised copy of the bank."""
    with without_tf32():
        return (F.normalize(queries) @ bank.T).div_(bank.norm(dim=1).clamp(min=1e-12))


def nearest(bank: Tensor, queries: Tensor, k: int, device: torch.device | None = None) -> tuple[Tensor, Tensor]:
    """The cosines and rows of each query's k nearest, the nearest first. `device` holds a block of each at a time."""
    device = device or queries.device
    most = ROWS_AT_ONCE * (1 if device.type == "cpu" else TIMES_ON_A_GPU)
    return within_memory(partial(_nearest, bank, queries, k, device), most)[0]


def _nearest(bank: Tensor, queries: Tensor, k: int, device: torch.device, at_once: int) -> tuple[Tensor, Tensor]:
    found = []
    for some in queries.split(math.ceil(at_once / ROWS_FOR_EACH_QUERY)):
        some = some.to(device)
        values, rows = some.new_empty(len(some), 0), some.new_empty(len(some), 0, dtype=torch.long)
        for start in range(0, len(bank), at_once):
            part = bank[start : start + at_once].to(device)
            best = cosines(part, some).topk(min(k, len(part)))
            values, rows = torch.cat([values, best.values], dim=1), torch.cat([rows, best.indices + start], dim=1)
            values, kept = values.topk(min(k, values.shape[1]))
            rows = rows.gather(1, kept)
        found.append((values.to(queries.device), rows.to(queries.device)))
    return torch.cat([values for values, _ in found]), torch.cat([rows for _, rows in found])


def nearest_others(vectors: Tensor, k: int, device: torch.device | None = None) -> tuple[Tensor, Tensor]:
    """The cosines and rows of each row's k nearest other rows, or of all the others if there are fewer.

    Beyond some thousands of rows, each is compared only with those in the nearest cells of a k-means clustering.
    """
    k, rows = min(k, len(vectors) - 1), torch.arange(len(vectors))[:, None]
    if len(vectors) <= 2 * CELL * CELLS_SEARCHED:
        values, found = nearest(vectors, vectors, k + 1, device)
    else:
        values, found = _nearest_in_cells(F.normalize(vectors), k + 1, device)
    others = (found == rows).byte().argsort(dim=1, stable=True)[:, :k]
    return values.gather(1, others), found.gather(1, others)


def _nearest_in_cells(units: Tensor, k: int, device: torch.device | None) -> tuple[Tensor, Tensor]:
    sample = units[torch.randperm(len(units), generator=torch.Generator().manual_seed(0))[: len(units) // 16]]
    centres = sample[: len(units) // CELL]
    for _ in range(4):
        centres = F.normalize(centres.index_add(0, nearest(centres, sample, 1, device)[1][:, 0], sample))
    cells = nearest(centres, units, CELLS_SEARCHED, device)[1]
    members, visits = (_rows_with_each(numbers, len(centres)) for numbers in (cells[:, 0], cells.flatten()))
    values, found = torch.full((len(units), k), -1.0), torch.arange(k).repeat(len(units), 1)
    for bank, queries in zip(members, visits, strict=True):
        if len(bank):
            bank, queries = bank[:MOST_IN_A_CELL], queries // CELLS_SEARCHED
            cosines_here, rows_here = nearest(units[bank], units[queries], k, device)
            values[queries], kept = torch.cat([values[queries], cosines_here], dim=1).topk(k)
            found[queries] = torch.cat([found[queries], bank[rows_here]], dim=1).gather(1, kept)
    return values, found


def _rows_with_each(numbers: Tensor, count: int) -> tuple[Tensor, ...]:
    return numbers.argsort(stable=True).split(numbers.bincount(minlength=count).tolist())


def connected(count: int, pairs: np.ndarray) -> np.ndarray:
    """For each of `count` rows, the first row that a chain of `pairs` [pairs, 2] joins it to."""
    graph = coo_array((np.ones(len(pairs), bool), (pairs[:, 0], pairs[:, 1])), shape=(count, count))
    components = connected_components(graph, directed=False)[1]
    return np.unique(components, return_index=True)[1][components]


def originals(*tables: FeatureTable) -> np.ndarray:
    """For each row of the tables in turn, the first row that is a copy of it: that shows the model the same pixels."""
    digests = np.concatenate([table.pixel_digests for table in tables])
    _, firsts, places = np.unique(digests, return_index=True, return_inverse=True)
    return firsts[places]


def among(digests: np.ndarray, *tables: FeatureTable) -> np.ndarray:
    """A mask of the rows whose file or pixels have one of the digests, and of their copies."""
    found = np.concatenate([np.isin(x.file_digests, digests) | np.isin(x.pixel_digests, digests) for x in tables])
    firsts = originals(*tables)
    return np.isin(firsts, firsts[found])
