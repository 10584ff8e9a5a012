"""How well the features give away an image's domain."""

import math

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

from ssltk.contracts.context import Context
from ssltk.contracts.evaluator import Evaluator, Features, Scores
from ssltk.evaluators.probes import Probe, accuracy


class DomainProbe(Evaluator):
    """A fresh linear probe predicts the domain, so lower is more invariant. "chance" is the largest domain's share.

    "information" is ln M less the probe's cross-entropy, in nats, as if the M domains were of one size.
    """

    needs = "domains"

    def __init__(self, context: Context, *, epochs: PositiveInt = 10) -> None:
        self.epochs = epochs

    def score(self, train: Features, val: Features) -> Scores:
        unseen = sorted(val.domain_masks().keys() - train.domain_masks().keys())
        notes = [f"the domain '{name}' is left out: it has no training images" for name in unseen]
        val = val.take(torch.isin(val.domains, train.domains))
        if not len(val):
            return {"notes": notes, "domains": {}}
        count = len(train.domain_names)
        logits = Probe(train, lambda x: x.domains, count, self.epochs, _log_likelihood).logits(val.vectors)
        scores = val.overall_and_by_domain(lambda mask: {"top1": accuracy(logits[mask], val.domains[mask])})
        chance = val.domains.bincount().max().item() / len(val)
        information = _information(logits, val.domains, train.domains.bincount(minlength=count))
        return {**scores, "chance": chance, "information": information, "notes": notes}


def _log_likelihood(logits: Tensor, domains: Tensor) -> float:
    return -F.cross_entropy(logits, domains).item()


def _information(logits: Tensor, domains: Tensor, fitted_on: Tensor) -> float:
    """`fitted_on` counts each domain's training images. Their log is the prior that the probe has learnt."""
    present, targets, counts = domains.unique(return_inverse=True, return_counts=True)
    balanced = logits[:, present] - fitted_on[present].log()
    return max(math.log(len(present)) - F.cross_entropy(balanced, targets, weight=1 / counts).item(), 0.0)
