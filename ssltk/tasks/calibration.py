"""From held-out logits to probabilities, and to the chance that a given label is wrong."""

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from ssltk.tasks.linear import IMPOSSIBLE

STRAY, _LBFGS = 0.01, {"maxiter": 30, "maxcor": 5}
USUAL_NOISE, NOISE_AS_LABELS = 0.03, 30
"""The share of labels that is expected to be wrong, and how many labels that expectation weighs."""


def calibrate(logits: Tensor, labels: Tensor, log_prior: Tensor, count: int) -> tuple[float, float]:
    """The scale of the logits, and the weight of the classes' shares, under which the held-out labels are likeliest.

    As in Platt's scaling, each of `count` independent labels gives a little to its strongest rival, so that a few
    labels that are all predicted do not give certainty. A label that is plainly wrong costs no more than `STRAY` says.
    """
    rivals, doubt = logits.scatter(1, labels[:, None], IMPOSSIBLE).argmax(1), 0.5 / (count + 2)
    rows, possible = torch.arange(len(labels)), logits > IMPOSSIBLE / 2

    def loss(scale: Tensor, weight: Tensor) -> Tensor:
        logs = (scale * logits + weight * log_prior).where(possible, IMPOSSIBLE).log_softmax(1)
        own = ((1 - STRAY) * logs[rows, labels].exp() + STRAY / logits.shape[1]).log()
        return -((1 - doubt) * own + doubt * logs[rows, rivals]).mean()

    @torch.enable_grad()
    def with_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        point = torch.tensor(values, dtype=torch.float32, requires_grad=True)
        value = loss(*point)
        return value.item(), torch.autograd.grad(value, point)[0].double().numpy()

    found = minimize(
        with_gradient, [1.0, 0.5], jac=True, method="L-BFGS-B", bounds=[(0.01, 100), (0, 1)], options=_LBFGS
    )
    return float(found.x[0]), float(found.x[1])


def fit_noise(logits: Tensor, labels: Tensor) -> tuple[float, float]:
    """The scale of calibrated logits and the share of wrong labels, if a wrong label is any other class.

    A hard image explains a label that the classifier finds a little unlikely, and only noise one that it rules out.
    """
    scales, noises = (1, 1.3, 1.7, 2.2, 3, 4), torch.logspace(-3, -0.4, 27)[:, None]
    prior = NOISE_AS_LABELS * (USUAL_NOISE * noises.log() + (1 - USUAL_NOISE) * (1 - noises).log())[:, 0]
    fits = torch.stack([torch.add(*_likelihoods(logits, labels, x, noises)).log().sum(1) + prior for x in scales])
    scale, noise = divmod(int(fits.argmax()), len(noises))
    return scales[scale], float(noises[noise])


def chance_of_wrong(logits: Tensor, labels: Tensor, scale: float, noise: float) -> Tensor:
    as_right, as_wrong = _likelihoods(logits, labels, scale, noise)
    return as_wrong / (as_right + as_wrong)


def _likelihoods(logits: Tensor, labels: Tensor, scale: float, noise: Tensor | float) -> tuple[Tensor, Tensor]:
    own = (scale * logits).softmax(1).gather(1, labels[:, None])[:, 0]
    return (1 - noise) * own, noise * (1 - own) / (logits.shape[1] - 1)
