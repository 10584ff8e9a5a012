"""From LABELLED and SOURCE to what is learned: embed them, align their domains, and fit what suits the labels."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ssltk import console
from ssltk.commands.embedder import Embedder
from ssltk.commands.labels.classes import LearnedClasses
from ssltk.commands.labels.learned import Learned, listed
from ssltk.commands.labels.pool import Labelled, Pool, joined
from ssltk.commands.labels.tags import LearnedTags
from ssltk.commands.labels.values import LearnedValues
from ssltk.commands.settings import Settings
from ssltk.data.sources import Source
from ssltk.errors import UserError
from ssltk.inference.domains import NO_DOMAIN, Means, aligned_table, rows_by_domain
from ssltk.inference.features import FeatureTable
from ssltk.tasks.offsets import domain_offsets, offsets_that_help

_BY_KIND: dict[str, type[Learned]] = {"label": LearnedClasses, "labels": LearnedTags, "value": LearnedValues}


def open_with_domains(settings: Settings, spec: Any, labelled: Labelled | None = None) -> Source:
    """SOURCE. Its folders are its domains if they can be, and otherwise they mean nothing."""
    plain = settings.open(spec)
    if settings.data.align_domains or _is_refused(settings) or not plain.counted or plain.domains:
        return plain
    if not any("/" in record.key for record in plain.first):
        return plain
    try:
        found = settings.open(spec, domains_by="auto")
    except UserError:
        return plain
    if found.length != plain.length:
        return plain
    sources = [source for source in labelled.sources if source.counted] if labelled else []
    are_classes = any(set(found.classes) & set(source.classes) for source in sources)
    if not found.domains and not are_classes and any(source.domains for source in sources):
        return settings.open(spec, domains_by="domain")
    return found if found.domains else plain


def pool_of(embedder: Embedder, labelled: Labelled, source: Source | None) -> Pool:
    found = embedder.embed_source(source) if source else None
    examples = labelled.embed(embedder, found)
    is_apart = found and not np.isin(found.pixel_digests, examples.pixel_digests).any()
    if found and is_apart and embedder.settings.data.align_domains and NO_DOMAIN not in embedder.stored_means:
        # Two sets without domains need not come from one source.
        found = replace(found, records=[replace(x, domain=x.domain or "SOURCE") for x in found.records])
    return Pool.of(labelled.name, examples, found)


def learn(embedder: Embedder, pool: Pool) -> tuple[Learned, Means]:
    """Also what each domain's unit features lose, if they are aligned."""
    means = _means(embedder, pool)
    if means:
        tables: dict[str, FeatureTable] = {x: getattr(pool, x) for x in ("labelled", "unlabelled", "source")}
        pool = replace(pool, **{name: aligned_table(table, means) for name, table in tables.items()})  # type: ignore[arg-type]
    return _BY_KIND[pool.kind](pool, embedder.settings.card.trained_labels), means


def _means(embedder: Embedder, pool: Pool) -> Means:
    settings, images = embedder.settings, joined([pool.labelled, pool.unlabelled])
    if pool.kind != "label":
        return embedder.align(images, embedder.stored_means)[1]
    classes, labels = pool.numbered()
    labels = torch.cat([labels, torch.full((len(pool.unlabelled),), -1)])
    means: Means
    if settings.data.align_domains:
        embedder.check_domains(images, embedder.stored_means)
        means = domain_offsets(images.vectors, images.domains, labels, len(classes), embedder.stored_means)
    elif _is_refused(settings):
        return {}
    else:
        means = offsets_that_help(images.vectors, images.domains, labels, len(classes))
    if not means:
        return {}
    console.say("aligned", listed([name or "the images with no domain" for name in rows_by_domain(images.domains)]))
    # A domain that is too small to be in the sample has no offset of its own.
    return dict.fromkeys(rows_by_domain(pool.source.domains), next(iter(means.values()))) | dict(means)


def _is_refused(settings: Settings) -> bool:
    return settings.changes.get("data", {}).get("align_domains") is False
