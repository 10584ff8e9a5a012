"""The tiles that dense evaluators read: the same ones for every encoder, each with that encoder's patches."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ssltk.data.masks import Legend
from ssltk.data.sources import Source
from ssltk.data.unreadable import Skipped
from ssltk.errors import UserError
from ssltk.evaluation.tables import Tables
from ssltk.inference.model import Model
from ssltk.inference.tiles import Survey, Tiler, check_classes


def has_masks(sets: Sequence[Source]) -> bool:
    return any(x.count().masks if x.counted else any(record.mask is not None for record in x.first) for x in sets)


def has_classes(sets: Sequence[Source]) -> bool:
    return any(record.classes for source in sets for record in source.first)


def with_tiles(
    tables: Tables, models: Mapping[str, Model], sets: Sequence[Source], limit: int, notes: list[str]
) -> Tables:
    """`limit` is the one that the tables were read with. A bad mask costs a run only the scores that need masks."""
    try:
        return _with_tiles(tables, models, sets, limit, notes)
    except UserError as error:
        notes.append(f"the masks are not scored: {str(error).rstrip('.')}")
        return tables


def _with_tiles(
    tables: Tables, models: Mapping[str, Model], sets: Sequence[Source], limit: int, notes: list[str]
) -> Tables:
    """The first set that has masks decides the tiling."""
    surveys = [Survey.of(table.records) for table in next(iter(tables.values()))]
    masks = [mask for survey in surveys for mask in survey.contents.values()]
    if not masks:
        return tables
    legend = Legend.of(masks)
    check_classes(legend, " and ".join(source.name for source in sets))
    first = next(survey for survey in surveys if survey.contents)
    tiling, tiles = first.tiling(legend), {}
    allowances = [survey.allowances(legend, tiling) for survey in surveys]
    if (used := sum(map(len, allowances))) < len(masks):
        notes.append(f"evaluation uses {used:,} of the {len(masks):,} masks")
    for name, model in models.items():
        tiler = Tiler(model, tiling)
        tiles[name] = [
            tiler.with_masks(source.sample(limit), legend, allowed, Skipped(None), augment=survey is first)
            for source, survey, allowed in zip(sets, surveys, allowances, strict=True)
        ]
    return {
        (name, tap): [
            replace(table, tiles=tuple(tuple(own.get(key, ())) for key in table.keys), mask_names=legend.names)
            for table, own in zip(of_sets, tiles[name], strict=True)
        ]
        for (name, tap), of_sets in tables.items()
    }
