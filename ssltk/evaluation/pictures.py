"""What the report draws, beside the results."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ssltk.data.bands import Bands
from ssltk.data.records import Record
from ssltk.evaluation.extraction import Tap
from ssltk.evaluation.features import Images
from ssltk.evaluation.findings import Findings
from ssltk.evaluation.measurement import Measurement
from ssltk.evaluation.results import TRAINED


@dataclass
class Pictures:
    records: list[Record]
    thumbnails: list[Tensor]
    vectors: Tensor
    """The trained encoder's features of those images."""
    bands: Bands
    figures: dict[str, Any]
    classified: tuple[str, Measurement] | None
    """The first evaluator that predicts classes."""

    @classmethod
    def of(cls, images: Images, findings: Findings, bands: Bands) -> "Pictures":
        shown = images.sets[-1]
        kept = images.splits.kept[-len(shown.records) :]
        rows = [row for row in shown.thumbnails if kept[row]] or list(shown.thumbnails)
        trained = ((name, measured[TRAINED]) for name, measured in findings.by_class.items())
        return cls(
            [shown.records[row] for row in rows],
            [shown.thumbnails[row] for row in rows],
            images.vectors(TRAINED, Tap()).sets[-1][rows, 0],
            bands,
            findings.figures,
            next(((name, x) for name, x in trained if x.predictions is not None and "classes" in x.scores), None),
        )
