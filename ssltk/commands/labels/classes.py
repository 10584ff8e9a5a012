"""One class an image."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ssltk import console
from ssltk.commands.labels.learned import Answers, Learned, listed
from ssltk.commands.labels.pool import Pool
from ssltk.commands.labels.prediction import Doubt
from ssltk.tasks.classifier import UNFAMILIAR, fit_calibrated, hedged
from ssltk.tasks.linear import in_parts
from ssltk.tasks.promise import Promise, promise


class LearnedClasses(Learned):
    outputs = ("probabilities",)

    def __init__(self, pool: Pool, trained_labels: np.ndarray) -> None:
        super().__init__(pool, trained_labels)
        self.classes, self.labels = pool.numbered()
        features, others = pool.labelled.vectors, pool.unlabelled.vectors
        self.fitted = fit_calibrated(features, self.labels, len(self.classes), others, self.groups, self.unseen)
        self.module = nn.Sequential(self.fitted.classifier, nn.Softmax(1))
        also = f" and {len(others):,} unlabelled images" if self.fitted.spreads else " alone"
        console.say("learned", f"from {len(features):,} labels{also}")

    def answer(self) -> Answers:
        classifier, features, given = (
            self.fitted.classifier,
            self.pool.source.vectors,
            torch.from_numpy(self.pool.given),
        )
        probabilities, strangeness = torch.empty(len(features), len(self.classes)), torch.empty(len(features))
        for rows in in_parts(torch.arange(len(features)), len(self.classes)):
            probabilities[rows], strangeness[rows] = classifier.judge(features[rows])
        expected = promise(self.fitted, probabilities[given < 0], strangeness[given < 0])
        probabilities = hedged(probabilities, strangeness)
        probabilities[given >= 0], strangeness[given >= 0] = 0, 0
        probabilities[given >= 0, self.labels[given[given >= 0]]] = 1
        top = probabilities.topk(2)
        self._say(expected, int((given < 0).sum()))
        prediction = self._prediction(
            np.array(self.classes)[probabilities.argmax(1).numpy()],
            top.values[:, 0],
            accuracy=expected and expected.accuracy,
            interval=expected and expected.interval,
            recall=dict(
                zip(self.classes, expected.recall if expected else [math.nan] * len(self.classes), strict=True)
            ),
            probabilities=probabilities.numpy(),
            unfamiliar=(strangeness > UNFAMILIAR).numpy(),
            doubted=self._doubts(),
        )
        return Answers(prediction, 1 - top.values[:, 0] + top.values[:, 1])

    def decided(self, outputs: Sequence[Tensor]) -> Tensor:
        return outputs[0].argmax(1)

    def _say(self, expected: Promise | None, unlabelled: int) -> None:
        if not expected:
            why = "not calibrated: that takes two unlike images of each class"
            why = why if self.unseen.any() else "too high: the encoder trained on all of these labels"
            console.say("accuracy", f"unknown, and the confidences are {why}")
            return
        low, high = expected.interval
        of = f" of the {unlabelled:,} unlabelled images" if unlabelled else ""
        tested = f"by cross-validation on {int(self.fitted.tested.sum()):,} labels"
        console.say("accuracy", f"expect {expected.accuracy:.1%}{of} (95% interval {low:.0%} to {high:.0%}), {tested}")
        recalls = list(zip(expected.recall, self.classes, strict=True))
        console.say(
            "recall", listed([f"{name} {x:.0%}" for x, name in sorted(x for x in recalls if not math.isnan(x[0]))], 10)
        )
        if lone := [name for x, name in recalls if math.isnan(x)]:
            console.say("note", f"only one label, or one group, for {listed(lone)}: too few to test. Label more")

    def _doubts(self) -> list[Doubt]:
        fitted, records = self.fitted, self.pool.labelled.records
        return [
            Doubt(
                records[row].key,
                self.classes[self.labels[row]],
                self.classes[fitted.guesses[row]],
                float(fitted.confidences[row]),
                records[row].path,
            )
            for row in fitted.doubted
        ]
