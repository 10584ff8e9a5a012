"""A quick kNN and the collapse measure during training, on a small sample that is decoded once."""

from collections.abc import Callable, Sequence

import numpy as np

from ssltk.contracts.context import Context
from ssltk.data.sources import Source
from ssltk.data.unreadable import Skipped
from ssltk.encoders.framing import Framed
from ssltk.evaluation.extraction import Tap, as_digests, extract, without_content
from ssltk.evaluation.features import Candidate
from ssltk.evaluation.measurement import Measurement, Vectors
from ssltk.evaluation.splits import Splits
from ssltk.evaluators.knn import Knn
from ssltk.layers import keeping_modes, spread

BANK, QUERIES = 5000, 1000


class Monitor:
    def __init__(
        self, candidate: Candidate, sets: Sequence[Source], skipped: Skipped, trained_labels: Callable[[], np.ndarray]
    ) -> None:
        self.candidate, self.skipped, self.trained_labels = candidate, skipped, trained_labels
        self.samples = list(zip(sets, (BANK, QUERIES) if len(sets) > 1 else (BANK + QUERIES,), strict=True))
        self.images: list[list[Framed]] = []
        self.files: list[bytes] = []

    def __call__(self) -> dict[str, float]:
        if not self.images:
            self._decode()
        encoder = self.candidate.encoder
        with keeping_modes(encoder):
            parts = [extract([encoder.eval()], images, quiet=True) for images in self.images]
        values = {"monitor/spread": spread(parts[0].plain(Tap())).item()}
        records = [record for part in parts for record in part.records]
        trained = np.isin(as_digests(self.files), self.trained_labels())
        splits = Splits(records, np.concatenate([part.digests for part in parts]), trained, len(parts[0].records))
        if folds := splits.folds("labels"):
            vectors = Vectors(splits, [part.vectors[0, Tap()] for part in parts])
            values["monitor/knn"] = Measurement(Knn(Context()), vectors, folds).headline
        return values

    def _decode(self) -> None:
        for source, limit in self.samples:
            self.images.append([])
            for record, pixels in self.candidate.frame(source.sample(limit), self.skipped):
                self.files.append(record.digest())
                self.images[-1].append((without_content(record), pixels))
