"""A number for each image."""

import numpy as np
import torch

from ssltk import console
from ssltk.commands.labels.learned import Answers, Learned
from ssltk.commands.labels.pool import Pool
from ssltk.tasks.regressor import COVERAGE, fit_regressor


class LearnedValues(Learned):
    outputs = ("value", "interval")

    def __init__(self, pool: Pool, trained_labels: np.ndarray) -> None:
        super().__init__(pool, trained_labels)
        self._check_groups()
        self.values = torch.tensor([record.value for record in pool.labelled.records], dtype=torch.float64)
        fitted = fit_regressor(pool.labelled.vectors, self.values.float(), self._folds())
        self.module, self.margin = fitted.regressor, fitted.regressor.margin
        guessing = (self.values - self.values.median()).abs().mean()
        errors = f"a mean error of {fitted.errors.abs().mean():.4g}, where the median value would give {guessing:.4g}"
        console.say("accuracy", f"expect {errors}; {COVERAGE:.0%} are within {self.margin:.4g}")

    def answer(self) -> Answers:
        given = torch.from_numpy(self.pool.given)
        values, intervals = (x.double() for x in self.module(self.pool.source.vectors))
        texts = [f"{value:.6g}" for value in values.tolist()]
        values[given >= 0] = self.values[given[given >= 0]]
        intervals[given >= 0] = values[given >= 0, None]
        labels = [
            text if row < 0 else str(x) for text, row, x in zip(texts, given.tolist(), values.tolist(), strict=True)
        ]
        confidences = torch.where(given >= 0, 1, COVERAGE)
        prediction = self._prediction(labels, confidences, values=values.numpy(), intervals=intervals.numpy())
        return Answers(prediction, torch.ones(len(values)))
