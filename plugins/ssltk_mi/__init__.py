"""The mutual-information constraint of Feng, Xu and Tao (ICCV 2019): features should keep what is in each image."""

import math
from typing import Any, Literal

import torch
import torch.nn.functional as F
from einops import einsum, rearrange
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

import ssltk
from ssltk_mi.estimators import jsd, nce, next_in_domain
from ssltk_mi.pooling import pooled

DEAD, SATURATED = 0.02, 0.97
"""Shares of the largest value that the estimate can take."""


class MutualInformation(ssltk.Constraint):
    """Within each domain, a critic must tell whether features and a feature map come from the same image.

    With `other_view`, each of `views` (by default those of x1's size) is matched to the map of the one before it, which
    is harder than matching its own. The "cosine" critic embeds both in `projection_dim` dimensions (by default 64), and
    divides their cosine by `temperature`. The paper's "mlp" scores the two joined, projecting only the features.

    `layer` names the map: by default conv4 if there is one, and otherwise the last stage but one. It is average-pooled
    to at most `grid` x `grid` places, as are a ViT's tokens to `grid`² runs, and `detach_map` keeps gradients from it.
    The loss has a part for each domain, and so has the measure: the estimate, shifted so that 0 means no information.
    nce scores every pair of images, and jsd two pairs for each image: choose it with the mlp critic and a large batch.
    """

    default_weight = 0.05
    replayable = True

    def __init__(
        self,
        context: ssltk.Context,
        *,
        estimator: Literal["jsd", "nce"] = "nce",
        critic: Literal["cosine", "mlp"] = "cosine",
        other_view: bool = True,
        temperature: PositiveFloat = 0.2,
        layer: str | None = None,
        grid: PositiveInt = 4,
        detach_map: bool = True,
        hidden_dim: PositiveInt = 512,
        projection_dim: PositiveInt | None = None,
        views: tuple[str, ...] = (),
    ) -> None:
        super().__init__()
        domain_count = len(context.several_domains())
        if context.batch_size < 2 * domain_count:
            raise ssltk.UserError(
                f"needs two images of each domain. Set train.batch_size to {2 * domain_count} or more."
            )
        stages = [name for name in context.layers if name not in ("patches", "features")] or ["features"]
        self.layer = layer or ("conv4" if "conv4" in stages else stages[max(len(stages) - 2, 0)])
        self.estimator, self.cosine, self.temperature = estimator, critic == "cosine", temperature
        self.other_view, self.detach_map = other_view, detach_map
        self.views = views or [view for view, size in context.views.items() if size == context.size]
        shape = context.layer_shape(self.layer)
        self.sides = tuple(min(side, grid) for side in shape[1:]) if len(shape) == 3 else (min(shape[0], grid**2),)
        map_dim = pooled(torch.zeros(1, *shape), self.sides).shape[1]
        self.on_map: nn.Module
        if self.cosine:
            self.on_features = ssltk.mlp([context.feature_dim, hidden_dim, projection_dim or 64])
            self.on_map = ssltk.mlp([map_dim, hidden_dim, projection_dim or 64])
        else:
            # The first layer on [features, map] is the sum of one layer on each, so no pair is ever joined.
            projection = [nn.Linear(context.feature_dim, projection_dim)] if projection_dim else []
            self.on_features = nn.Sequential(*projection, nn.Linear(projection_dim or context.feature_dim, hidden_dim))
            self.on_map = nn.Linear(map_dim, hidden_dim, bias=False)
            self.critic = nn.Sequential(nn.ReLU(), *ssltk.mlp([hidden_dim, hidden_dim, 1], batch_norm=False))

    def forward(self, step: ssltk.Step) -> ssltk.Term:
        z = self._embedded(step, self.on_features, [step.features(view) for view in self.views])
        layers = [pooled(step.features(view, self.layer), self.sides) for view in self.views]
        own_maps = self._embedded(step, self.on_map, [x.detach() for x in layers] if self.detach_map else layers)
        if self.other_view:
            own_maps = own_maps.roll(1, dims=1)
        maps, domains = step.gather(own_maps), step.gather(step.domains)
        positive = self._score(step, z, own_maps)
        if self.estimator == "jsd":
            partners = next_in_domain(domains)[step.rows]
            estimates = jsd(positive, self._score(step, z, maps[partners])).mean(1)
            usable = partners != torch.arange(len(domains), device=z.device)[step.rows]
            ceiling = torch.full_like(estimates, math.log(4))
        else:
            same = step.domains[:, None] == domains
            estimates = nce(positive, self._score_all(step, z, maps), rearrange(same, "i j -> i 1 j")).mean(1)
            usable, ceiling = same.sum(1) > 1, same.sum(1).log()
        loss, most = -step.domain_means(estimates, usable), step.domain_means(ceiling, usable)
        return ssltk.Term(loss, measure=most - loss, logs={"ceiling": most.mean()})

    def review(self, logs: dict[str, float], scores: dict[str, Any]) -> list[str]:
        if "ceiling" not in logs:  # A run of format 1 that was resumed only to be scored.
            return []
        ended = f"its estimate ends at {logs['measure']:.2f} of a possible {logs['ceiling']:.2f} nats"
        if logs["measure"] <= DEAD * logs["ceiling"]:
            fix = (
                "Lower the weight, or train for longer" if self.cosine else 'Lower the weight, or set critic = "cosine"'
            )
            return [f"the critic is dead, so the term teaches nothing: {ended}. {fix}"]
        if logs["measure"] >= SATURATED * logs["ceiling"]:
            fix = 'Make its task harder, with other_view = true, estimator = "nce" and stronger augmentations'
            return [f"the critic is saturated, so the term teaches nothing more: {ended}. {fix}"]
        return []

    def _embedded(self, step: ssltk.Step, network: nn.Module, by_view: list[Tensor]) -> Tensor:
        """[batch, views, dim]."""
        rows = step.run(network, rearrange(by_view, "v b d -> (b v) d"))
        return rearrange(F.normalize(rows) if self.cosine else rows, "(b v) d -> b v d", v=len(by_view))

    def _score(self, step: ssltk.Step, z: Tensor, maps: Tensor) -> Tensor:
        if self.cosine:
            return (z * maps).sum(-1) / self.temperature
        return step.run(self.critic, z + maps)[..., 0]

    def _score_all(self, step: ssltk.Step, z: Tensor, maps: Tensor) -> Tensor:
        """[i, view, j]: image i's features against image j's map."""
        if self.cosine:
            return einsum(z, maps, "i v d, j v d -> i v j") / self.temperature
        return self._score(step, rearrange(z, "i v d -> i v 1 d"), rearrange(maps, "j v d -> 1 v j d"))


@ssltk.hookimpl
def ssltk_constraints() -> dict[str, type[ssltk.Constraint]]:
    return {"mutual_information": MutualInformation}
