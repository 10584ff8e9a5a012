"""What is learned from labels of any kind. `predict`, `select` and `export` share it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ssltk import console
from ssltk.commands.labels.pool import Pool
from ssltk.commands.labels.prediction import Prediction
from ssltk.errors import UserError
from ssltk.inference.groups import FEWEST_GROUPS, deal, groups
from ssltk.inference.neighbours import among
from ssltk.tasks.folds import FOLDS


class Answers(NamedTuple):
    prediction: Prediction
    doubts: Tensor
    """[images], from 0 to 1: how much each image's own label would tell."""


class Learned(ABC):
    """`trained_labels` are digests of the images whose labels the encoder trained on."""

    outputs: ClassVar[tuple[str, ...]]
    module: nn.Module
    """From features to a tensor for each of `outputs`."""
    classes: tuple[str, ...] = ()

    def __init__(self, pool: Pool, trained_labels: np.ndarray) -> None:
        self.pool, notes = pool, list[str]()
        self.groups = torch.from_numpy(groups(pool.labelled, notes=notes))
        self.unseen = torch.from_numpy(~among(trained_labels, pool.labelled))
        if (count := len(self.groups.unique())) < len(self.groups):
            found = "one group" if count == 1 else f"{count:,} groups"
            notes.append(f"the {len(self.groups):,} labels are in {found}, and a group is only ever held out whole")
        if self.unseen.any() and (seen := int((~self.unseen).sum())):
            notes.append(f"the encoder trained on {seen:,} of the labels, so only the others are held out")
        for note in notes:
            console.say("note", note)

    @abstractmethod
    def answer(self) -> Answers:
        """For the images of SOURCE. Those that were given a label keep it."""

    @property
    def metadata(self) -> dict[str, Any]:
        return {"classes": self.classes} if self.classes else {}

    def decided(self, outputs: Sequence[Tensor]) -> Tensor:
        """From the module's outputs to the labels that it gives."""
        return outputs[0]

    def _check_groups(self) -> None:
        if (count := len(self.groups.unique())) < FEWEST_GROUPS:
            problem = f"{self.pool.name} has {count} labelled images that are unlike each other"
            raise UserError(f"{problem}, and it takes {FEWEST_GROUPS} to test what is learned. Label more.")

    def _folds(self, *strata: np.ndarray) -> Tensor:
        return torch.from_numpy(deal(self.groups.numpy(), FOLDS, *strata))

    def _prediction(self, labels: Iterable[str], confidences: Tensor, **attributes: Any) -> Prediction:
        source = self.pool.source
        paths = np.array([x.path or "" for x in source.records]) if any(x.path for x in source.records) else None
        found = Prediction(np.array(source.keys), np.array(labels), confidences.contiguous().numpy(), None, [], [])
        return found.having(paths=paths, classes=self.classes or None, **attributes)


def listed(items: Sequence[str], most: int = 5) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" if len(items) > most else "")
