"""A quick kNN and the collapse measure during training, on a small sample that is decoded once."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from ssltk.contracts.context import Context
from ssltk.data.records import as_digests
from ssltk.data.sources import Source
from ssltk.data.unreadable import Skipped
from ssltk.evaluation.measurement import Measurement
from ssltk.evaluation.splits import Splits
from ssltk.evaluators.knn import Knn
from ssltk.inference.features import FeatureTable
from ssltk.inference.forward import Tap, forward
from ssltk.inference.framing import Framed, as_thumbnails
from ssltk.inference.model import Model
from ssltk.layers import spread

BANK, QUERIES = 5000, 1000


class Monitor:
    """`model_now` gives the encoder with the weights that it has at the time."""

    def __init__(
        self,
        model_now: Callable[[], Model],
        sets: Sequence[Source],
        skipped: Skipped,
        trained_labels: Callable[[], np.ndarray],
    ) -> None:
        self.model_now, self.skipped, self.trained_labels = model_now, skipped, trained_labels
        self.samples = list(zip(sets, (BANK, QUERIES) if len(sets) > 1 else (BANK + QUERIES,), strict=True))
        self.decoded: list[tuple[list[Framed], FeatureTable]] = []
        self.splits: Splits | None = None

    def __call__(self) -> dict[str, float]:
        model = self.model_now()
        self.decoded = self.decoded or [self._decode(model, source, limit) for source, limit in self.samples]
        output = model, Tap()
        tables = [
            replace(table, vectors=torch.cat([found[output] for _, found in forward([output], images)]))
            for images, table in self.decoded
        ]
        values = {"monitor/spread": spread(tables[0].vectors).item()}
        splits = self.splits = self.splits or Splits.of(tables, self.trained_labels(), device=model.device)
        if folds := splits.folds("labels"):
            values["monitor/knn"] = Measurement(Knn(Context(device=model.device)), splits, tables, folds).headline
        return values

    def _decode(self, model: Model, source: Source, limit: int) -> tuple[list[Framed], FeatureTable]:
        """The images, and all of their table but the vectors."""
        images, files = [], []
        for image in model.frame(source.sample(limit), self.skipped):
            files.append(image.record.digest())
            images.append(image._replace(record=image.record.without_content()))
        records, pixels = [image.record for image in images], as_digests(image.digest for image in images)
        thumbnails = as_thumbnails(bytearray().join(image.thumbnail for image in images))
        return images, FeatureTable(
            records, torch.empty(len(images), 0), as_digests(files), pixels, thumbnails=thumbnails
        )
