"""The domain adversary of Feng, Xu and Tao (ICCV 2019): features should not tell which source an image came from."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

import ssltk

TOLERANCE = 0.05
"""In nats: how far over its bound the information may end, for the noise of a probe and of dual ascent."""


def reverse_gradient(tensor: Tensor) -> Tensor:
    """The identity forwards, and times -1 backwards."""
    return tensor.detach() - (tensor - tensor.detach())


class DomainAdversary(ssltk.Constraint):
    """A discriminator learns each image's domain from its features, and the encoder gets the reversed gradient.

    The loss is the mean over domains and `views` of the cross-entropy, CE; by default it covers each view of x1's size.
    The measure is the domain information ln M - CE, in nats, for M domains. The encoder may only have outwitted this
    discriminator, so in the end `at_most` is judged by the fresh `domain_probe`.
    """

    default_weight = 0.1
    default_ramp = 0.2
    replayable = True

    def __init__(self, context: ssltk.Context, *, hidden_dim: PositiveInt = 512, views: tuple[str, ...] = ()) -> None:
        super().__init__()
        self.domain_count = len(context.several_domains())
        self.views = views or [view for view, size in context.views.items() if size == context.size]
        widths = [context.feature_dim, hidden_dim, hidden_dim, self.domain_count]
        self.discriminator = ssltk.mlp(widths, batch_norm=False)

    def forward(self, step: ssltk.Step) -> ssltk.Term:
        features = torch.stack([step.features(view) for view in self.views], dim=1)
        logits = step.run(self.discriminator, reverse_gradient(features))
        domains = step.domains[:, None].expand(logits.shape[:2])
        losses = F.cross_entropy(logits.mT, domains, ignore_index=-1, reduction="none").mean(1)
        right = (logits.argmax(-1) == domains).float().mean(1)
        present = (step.gather(step.domains)[:, None] == torch.arange(self.domain_count, device=logits.device)).any(0)
        loss, accuracy = (step.domain_means(values).sum() / present.sum().clamp(min=1) for values in (losses, right))
        information = math.log(self.domain_count) - loss
        return ssltk.Term(loss, measure=information, logs={"accuracy": accuracy})

    def parameter_groups(self) -> list[dict[str, Any]]:
        # The weight acts on the encoder alone. A discriminator that it slowed down would understate the information,
        # and one with momentum lags behind the encoder, which then swaps the domains round instead of merging them.
        return [{"params": self.parameters(), "unweighted": True, "no_momentum": True}]

    def review(self, logs: dict[str, float], scores: dict[str, Any]) -> list[str]:
        if "at_most" not in logs:
            return []
        bound, own = logs["at_most"], logs["measure"]
        fresh = scores.get("domain_probe", {}).get("information")
        if fresh is None:
            return [f"at_most = {bound:g} is unchecked: only the evaluator domain_probe can tell whether it is met"]
        if max(own, fresh) <= bound + TOLERANCE:
            return []
        found = f"a fresh probe finds {fresh:.2f} nats of domain information"
        if own <= bound + TOLERANCE:
            return [f"at_most = {bound:g} is not met: {found}, though the adversary's own measure is {own:.2f}"]
        found += f", and the adversary itself {own:.2f}"
        return [f"at_most = {bound:g} is not met: {found}. Train for longer, or raise dual_rate"]


@ssltk.hookimpl
def ssltk_constraints() -> dict[str, type[ssltk.Constraint]]:
    return {"domain_adversary": DomainAdversary}
