"""How well the features give away an image's domain."""

import torch
from pydantic import PositiveInt

from ssltk.contracts.context import Context
from ssltk.contracts.evaluator import Evaluator, Features, Scores
from ssltk.evaluators.probes import accuracy, probe


class DomainProbe(Evaluator):
    """A fresh linear probe predicts the domain, so lower is more invariant. "chance" is the largest domain's share."""

    needs = "domains"

    def __init__(self, context: Context, *, epochs: PositiveInt = 10) -> None:
        self.epochs = epochs

    def score(self, train: Features, val: Features) -> Scores:
        unseen = sorted(val.domain_masks().keys() - train.domain_masks().keys())
        notes = [f"the domain '{name}' is left out: it has no training images" for name in unseen]
        val = val.take(torch.isin(val.domains, train.domains))
        if not len(val):
            return {"notes": notes, "domains": {}}
        logits, _ = probe(train, val.vectors, lambda x: x.domains, len(train.domain_names), self.epochs, accuracy)
        scores = val.overall_and_by_domain(lambda mask: {"top1": accuracy(logits[mask], val.domains[mask])})
        return {**scores, "chance": val.domains.bincount().max().item() / len(val), "notes": notes}
