"""Weighted k-nearest-neighbour classification."""

import torch
from pydantic import PositiveFloat, PositiveInt

from ssltk.contracts.context import Context
from ssltk.contracts.evaluator import Evaluator, Features, Scores
from ssltk.evaluators.nearest import nearest


class Knn(Evaluator):
    """The `k` nearest training images vote, each with the weight exp(cos / `temperature`)."""

    needs = "labels"

    def __init__(self, context: Context, *, k: PositiveInt = 20, temperature: PositiveFloat = 0.1) -> None:
        self.k, self.temperature = k, temperature

    def score(self, train: Features, val: Features) -> Scores:
        k = min(self.k, len(train))
        cosines, rows = nearest(train.vectors, val.vectors, k)
        weights = ((cosines - cosines[:, :1]) / self.temperature).exp()
        votes = torch.zeros(len(val), len(train.class_names)).scatter_add_(1, train.labels[rows], weights)
        right = (votes.argmax(1) == val.labels).double()
        scores = val.overall_and_by_domain(lambda mask: {"top1": right[mask].mean().item()})
        notes = [f"k is {k}, not {self.k}: there are no more labelled images"] if k < self.k else []
        return {**scores, "settings": {"k": k}, "notes": notes}
