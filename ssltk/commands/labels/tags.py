"""Several classes an image."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ssltk import console
from ssltk.commands.labels.learned import Answers, Learned, listed
from ssltk.commands.labels.pool import Pool
from ssltk.data.records import in_order
from ssltk.tasks.promise import interval_of
from ssltk.tasks.tagger import fit_tagger


class LearnedTags(Learned):
    outputs = ("probabilities",)

    def __init__(self, pool: Pool, trained_labels: np.ndarray) -> None:
        super().__init__(pool, trained_labels)
        self._check_groups()
        records = pool.labelled.records
        self.classes = in_order({name for record in records for name in record.classes})
        self.marks = torch.tensor(
            [[1 if name in x.classes else -1 if name in x.difficult else 0 for name in self.classes] for x in records],
            dtype=torch.int8,
        )
        rarest = (self.marks.eq(1) / self.marks.eq(1).sum(0)).argmax(1)
        self.fitted = fit_tagger(pool.labelled.vectors, self.marks, self._folds(rarest.numpy()), self.unseen)
        self.module, self.thresholds = self.fitted.tagger, self.fitted.tagger.thresholds
        self.precisions = dict(zip(self.classes, self.fitted.average_precisions, strict=True))
        if tested := sorted((value, name) for name, value in self.precisions.items() if not math.isnan(value)):
            lowest = listed([f"{name} {value:.0%}" for value, name in tested])
            console.say("precision", f"a mean average precision of {np.mean([x for x, _ in tested]):.1%}: {lowest}")
        if untested := [name for name, value in self.precisions.items() if math.isnan(value)]:
            console.say("note", f"too few labels to test {listed(untested)}. Label more")

    def answer(self) -> Answers:
        given = torch.from_numpy(self.pool.given)
        probabilities = self.module(self.pool.source.vectors)
        probabilities[given >= 0] = self.marks[given[given >= 0]].eq(1).float()
        found = self.decided([probabilities])
        confidences = probabilities.where(found, 1 - probabilities).prod(1)
        prediction = self._prediction(
            ["|".join(self.classes[index] for index in row.nonzero()[0]) for row in found.numpy()],
            confidences,
            probabilities=probabilities.numpy(),
            thresholds=dict(zip(self.classes, self.thresholds.tolist(), strict=True)),
            average_precisions=self.precisions,
        )
        if self.unseen.any():
            right = ((self.decided([self.fitted.held_out]) == self.marks.eq(1)) | self.marks.lt(0)).all(1)
            accuracy = float(right[self.unseen].float().mean())
            low, high = interval_of(accuracy, len(self.groups[self.unseen].unique()))
            console.say(
                "accuracy", f"expect all classes right in {accuracy:.1%} (95% interval {low:.0%} to {high:.0%})"
            )
            prediction = prediction.having(accuracy=accuracy, interval=(low, high))
        return Answers(prediction, 1 - confidences)

    @property
    def metadata(self) -> dict[str, Any]:
        return {"classes": self.classes, "thresholds": self.thresholds.tolist()}

    def decided(self, outputs: Sequence[Tensor]) -> Tensor:
        return outputs[0] >= self.thresholds
