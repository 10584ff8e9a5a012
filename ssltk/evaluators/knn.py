"""Weighted k-nearest-neighbour classification."""

from statistics import fmean

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from ssltk.contracts.context import Context
from ssltk.contracts.evaluator import Evaluator, Features, Scores
from ssltk.inference.neighbours import nearest


class Knn(Evaluator):
    """The `k` nearest training images vote, each with the weight exp(cos / `temperature`).

    "across_domains" is the mean over domains of top-1 when only the other domains' images vote.
    """

    needs = "labels"

    def __init__(self, context: Context, *, k: PositiveInt = 20, temperature: PositiveFloat = 0.1) -> None:
        self.k, self.temperature, self.device = k, temperature, context.device

    def score(self, train: Features, val: Features) -> Scores:
        predictions = self._vote(train, val.vectors)
        right = (predictions == val.labels).double()
        scores = val.overall_and_by_domain(lambda mask: {"top1": right[mask].mean().item()})
        if across := self._across_domains(train, val):
            scores["across_domains"] = fmean(across.values())
            for name, top1 in across.items():
                scores["domains"][name]["across_domains"] = top1
        k = min(self.k, len(train))
        notes = [f"k is {k}, not {self.k}: there are no more labelled images"] if k < self.k else []
        return {**scores, "predictions": predictions.tolist(), "settings": {"k": k}, "notes": notes}

    def _vote(self, bank: Features, queries: Tensor) -> Tensor:
        cosines, rows = nearest(bank.vectors, queries, min(self.k, len(bank)), self.device)
        weights = ((cosines - cosines[:, :1]) / self.temperature).exp()
        votes = torch.zeros(len(queries), len(bank.class_names)).scatter_add_(1, bank.labels[rows], weights)
        return votes.argmax(1)

    def _across_domains(self, train: Features, val: Features) -> dict[str, float]:
        top1 = {}
        for name, mask in val.domain_masks().items():
            others = (train.domains >= 0) & (train.domains != val.domain_names.index(name))
            if others.any():
                right = self._vote(train.take(others), val.vectors[mask]) == val.labels[mask]
                top1[name] = right.double().mean().item()
        return top1
