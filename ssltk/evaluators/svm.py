"""The linear SVM of the PACS protocol."""

import warnings
from statistics import fmean
from typing import Annotated

from pydantic import Field, PositiveFloat

from ssltk.contracts.context import Context
from ssltk.contracts.evaluator import Evaluator, Features, Scores


class Svm(Evaluator):
    """For each domain, a linear SVM is fitted on its training images and scores its own. "top1" is their average.

    Features are standardised. Of several `costs` (C), the best on a fifth of the training images is used.
    """

    needs = "labels"

    def __init__(
        self, context: Context, *, costs: Annotated[tuple[PositiveFloat, ...], Field(min_length=1)] = (0.01, 0.1, 1.0)
    ) -> None:
        self.costs = costs

    def score(self, train: Features, val: Features) -> Scores:
        fitting, scored = train.domain_masks(), val.domain_masks()
        shared = [name for name in scored if name in fitting]
        if not shared:
            return {"top1": self._tuned(train, val), "domains": {}}
        domains = {name: {"top1": self._tuned(train.take(fitting[name]), val.take(scored[name]))} for name in shared}
        notes = [
            f"the domain '{name}' is left out: it has no training images" for name in scored if name not in fitting
        ]
        return {"top1": fmean(scores["top1"] for scores in domains.values()), "domains": domains, "notes": notes}

    def _tuned(self, train: Features, val: Features) -> float:
        cost = self.costs[0]
        if len(self.costs) > 1 and len(train) >= 10:
            fitting, held = train.split(0.2)
            cost = max(self.costs, key=lambda cost: _accuracy(fitting, held, cost))
        return _accuracy(train, val, cost)


def _accuracy(train: Features, val: Features, cost: float) -> float:
    from sklearn.pipeline import make_pipeline  # Slow to import, and most runs have no use for it.
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import LinearSVC

    if len(train.labels.unique()) == 1:
        return (val.labels == train.labels[0]).double().mean().item()
    model = make_pipeline(StandardScaler(), LinearSVC(C=cost, random_state=0))
    with warnings.catch_warnings(action="ignore"):
        return model.fit(train.vectors.numpy(), train.labels.numpy()).score(val.vectors.numpy(), val.labels.numpy())
