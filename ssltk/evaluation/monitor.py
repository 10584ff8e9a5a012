"""A quick kNN and the collapse measure during training, on a small sample that is decoded once."""

from dataclasses import replace

from ssltk.contracts.context import Context
from ssltk.contracts.encoder import Encoder
from ssltk.data.records import Census, in_order
from ssltk.data.skipping import Skipped
from ssltk.data.sources import Source
from ssltk.evaluation.extraction import Framed, Tap, extract, frame
from ssltk.evaluation.scoring import describe
from ssltk.evaluators.knn import Knn
from ssltk.layers import spread

BANK, QUERIES = 5000, 1000


class Monitor:
    def __init__(self, encoder: Encoder, size: int, train: Source, val: Source | None, skipped: Skipped) -> None:
        self.encoder, self.size, self.skipped = encoder, size, skipped
        self.samples = [(train, BANK), (val, QUERIES)] if val else [(train, BANK + QUERIES)]
        self.images: list[list[Framed]] = []

    def __call__(self) -> dict[str, float]:
        if not self.images:
            for source, limit in self.samples:
                framed = frame(source.sample(limit), self.encoder.framing(self.size), self.skipped)
                self.images.append([(replace(record, content=b""), pixels) for record, pixels in framed])
        parts = [extract([self.encoder.eval()], images, quiet=True) for images in self.images]
        self.encoder.train()
        classes = in_order(Census.of(record for part in parts for record in part.records).classes)
        sets = [replace(describe(part.records, classes, ()), vectors=part.plain(Tap())) for part in parts]
        values = {"monitor/spread": spread(sets[0].vectors).item()}
        bank, queries = (part.take(part.labels >= 0) for part in (sets if sets[1:] else sets[0].split(1 / 6)))
        if len(bank) and len(queries):
            values["monitor/knn"] = Knn(Context()).score(bank, queries)["top1"]
        return values
