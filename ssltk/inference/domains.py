"""`data.align_domains`: each image's unit feature, less the mean unit feature of its domain."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ssltk.inference.features import FeatureTable

Means = Mapping[str, Sequence[float]]
"""By domain, as an export's "domain_means" holds them."""
Domains = Sequence[str | None]
"""Each image's domain. The images that have none count as one source."""

NO_DOMAIN = ""
FEWEST_FOR_A_MEAN, FEWEST_TO_TRUST = 5, 30


def domain_means(vectors: Tensor, domains: Domains, known: Means | None = None) -> dict[str, list[float]]:
    """The `known` means, and one for each other domain here.

    A handful of images, less their own mean, would lose what tells them from the rest. They take the nearest mean.
    """
    means = {name: list(mean) for name, mean in (known or {}).items()}
    too_few = {}
    for name, rows in rows_by_domain(domains).items():
        if name not in means:
            own = F.normalize(vectors[rows]).mean(0)
            if len(rows) >= FEWEST_FOR_A_MEAN:
                means[name] = own.tolist()
            else:
                too_few[name] = own
    if too_few:
        choices = torch.tensor(list(means.values())) if means else F.normalize(vectors).mean(0, keepdim=True)
        for name, own in too_few.items():
            means[name] = choices[(choices - own).norm(dim=1).argmin()].tolist()
    return means


def aligned(vectors: Tensor, domains: Domains, known: Means | None = None) -> Tensor:
    """From [images, dim], or from [images, copies, dim] if all their domains are known. A new one gets its own mean."""
    means = domain_means(vectors, domains, known)
    units = F.normalize(vectors, dim=-1)
    for name, rows in rows_by_domain(domains).items():
        units[rows] -= torch.tensor(means[name])
    return units


def aligned_table(table: FeatureTable, known: Means) -> FeatureTable:
    domains = table.domains
    means = domain_means(table.vectors, domains, known)
    copies = None if table.augmented is None else aligned(table.augmented, domains, means)
    return replace(table, vectors=aligned(table.vectors, domains, means), augmented=copies)


def less_nearest_mean(units: Tensor, means: Tensor) -> Tensor:
    """Align unit vectors [images, dim] whose domains are unknown, by the nearest of `means` [domains, dim]."""
    return units - means[(2 * units @ means.T - means.square().sum(1)).argmax(1)]


def notes_on_means(domains: Domains, known: Iterable[str] = ()) -> list[str]:
    """A notice for each domain, other than the `known`, whose mean rests on too few images."""
    notes, known = [], set(known)
    for name, rows in rows_by_domain(domains).items():
        if name not in known and len(rows) < FEWEST_TO_TRUST:
            what = f"the domain '{name}'" if name != NO_DOMAIN else "the source with no domain"
            effect = "is aligned by the nearest mean" if len(rows) < FEWEST_FOR_A_MEAN else "is aligned only roughly"
            notes.append(f"{what} has too few images ({len(rows)}) for its mean to be trusted, and {effect}")
    return notes


def rows_by_domain(domains: Domains) -> dict[str, list[int]]:
    rows: dict[str, list[int]] = {}
    for row, name in enumerate(domains):
        rows.setdefault(name or NO_DOMAIN, []).append(row)
    return rows
