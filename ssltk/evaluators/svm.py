"""The linear SVM of the PACS protocol."""

from collections.abc import Callable
from statistics import fmean
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat
from torch import Tensor

from ssltk import console
from ssltk.contracts.context import Context
from ssltk.contracts.evaluator import Evaluator, Features, Scores
from ssltk.tasks.preconditioner import Whitening

MOST_ITERATIONS = 300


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
            predictions = self._predict(train, val.vectors)
            return {"top1": _share(predictions == val.labels), "domains": {}, "predictions": predictions.tolist()}
        predictions = torch.full((len(val),), -1)
        per_image = torch.full((len(val),), torch.nan, dtype=torch.float64)
        counted, domains = sum(int(scored[name].sum()) for name in shared), {}
        for name in shared:
            mask = scored[name]
            predictions[mask] = self._predict(train.take(fitting[name]), val.vectors[mask])
            right = predictions[mask] == val.labels[mask]
            domains[name] = {"top1": _share(right)}
            per_image[mask] = right.double() * counted / (len(shared) * len(right))
        return {
            "top1": fmean(scores["top1"] for scores in domains.values()),
            "domains": domains,
            "predictions": predictions.tolist(),
            "per_image": per_image.tolist(),
            "notes": [f"the domain '{x}' is left out: it has no training images" for x in scored if x not in fitting],
        }

    def _predict(self, train: Features, queries: Tensor) -> Tensor:
        cost = self.costs[0]
        if len(self.costs) > 1 and len(train) >= 10:
            fitting, held = train.split(0.2)
            cost = max(self.costs, key=lambda cost: _share(_fit(fitting, cost)(held.vectors) == held.labels))
        return _fit(train, cost)(queries)


def _share(right: Tensor) -> float:
    return right.double().mean().item()


def _fit(train: Features, cost: float) -> Callable[[Tensor], Tensor]:
    """liblinear's problem, each class against the rest: (|w|² + b²) / 2 + C sum max(0, 1 - y (w x + b))².

    Preconditioned L-BFGS solves it in a number of passes that does not grow with the images, as liblinear's does.
    """
    classes = train.labels.unique()
    signs = torch.where(train.labels[:, None] == classes, 1.0, -1.0)
    whitening = Whitening(train.vectors)

    def inputs_of(vectors: Tensor) -> Tensor:
        inputs = whitening.standardised(vectors)
        return F.pad(inputs if whitening.axes is None else inputs @ whitening.axes, (0, 1), value=1.0)

    inputs, variances = inputs_of(train.vectors), F.pad(whitening.variances, (0, 1), value=1.0)
    # The inverse root of the curvature, if a tenth of the images lie within the margin.
    scale = (1 + 0.2 * cost * len(train) * variances[:, None]).rsqrt()
    scaled = torch.zeros(len(scale), len(classes))
    solver = torch.optim.LBFGS(
        [scaled], max_iter=MOST_ITERATIONS, history_size=10, tolerance_change=1e-7, line_search_fn="strong_wolfe"
    )
    with console.progress("svm", None) as advance:

        def objective() -> Tensor:
            weights = scale * scaled
            shortfall = (1 - signs * (inputs @ weights)).relu_()
            scaled.grad = scale * (weights - 2 * cost * ((signs * shortfall).T @ inputs).T)
            advance(1, "passes")
            return weights.double().square().sum() / 2 + cost * shortfall.double().square().sum()

        solver.step(objective)
    return lambda queries: classes[(inputs_of(queries) @ (scale * scaled)).argmax(1)]
