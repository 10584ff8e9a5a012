"""What the report draws, beside the results."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image
from torch import Tensor

from ssltk.data.bands import Bands
from ssltk.data.records import Record
from ssltk.data.sources import Source
from ssltk.data.thumbnails import thumbnails
from ssltk.evaluation.findings import Findings
from ssltk.evaluation.measurement import Measurement
from ssltk.evaluation.results import TRAINED
from ssltk.inference.features import FeatureTable

MOST_SHOWN, THUMBNAIL = 1000, 72


@dataclass
class Pictures:
    shown: FeatureTable
    """The trained encoder's features of a random choice of the images."""
    thumbnails: Callable[[Sequence[Record]], list[Image.Image]]
    bands: Bands
    figures: dict[str, Any]
    classified: tuple[str, Measurement] | None
    """The first evaluator that predicts classes."""

    @classmethod
    def of(
        cls, table: FeatureTable, kept: Tensor, source: Source, limit: int, findings: Findings, bands: Bands
    ) -> "Pictures":
        """`table` holds `source.sample(limit)`, and `kept` marks its rows that are no copies."""
        trained = ((name, measured[TRAINED]) for name, measured in findings.by_class.items())
        return cls(
            table.take(_chosen(table.records, kept.nonzero()[:, 0].tolist() or range(len(table)))),
            lambda records: thumbnails(records, source.sample(limit), bands, THUMBNAIL),
            bands,
            findings.figures,
            next(((name, x) for name, x in trained if x.predictions is not None and "classes" in x.scores), None),
        )


def _chosen(records: Sequence[Record], rows: Sequence[int]) -> list[int]:
    """Labelled images come first, but a quarter of the places is kept for the others."""
    shuffled = random.Random(0).sample(rows, len(rows))
    labelled, others = ([row for row in shuffled if bool(records[row].classes) == has] for has in (True, False))
    labelled = labelled[: MOST_SHOWN - min(len(others), MOST_SHOWN // 4)]
    return sorted([*labelled, *others][:MOST_SHOWN])
