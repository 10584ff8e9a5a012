"""The mutual-information constraint of Feng, Xu and Tao (ICCV 2019): features should keep what is in each image."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from einops import rearrange
from pydantic import PositiveInt
from torch import Tensor, nn

import ssltk
from ssltk_mi.estimators import jsd, nce, next_in_domain


class MutualInformation(ssltk.Constraint):
    """Within each domain, a critic must tell whether features and a feature map come from the same image.

    `layer` names the map: by default conv4 if there is one, and otherwise the last stage but one. It is average-pooled
    to at most `grid` x `grid` places, as are a ViT's tokens to `grid`² runs, and `detach_map` keeps gradients from it.
    `projection_dim` projects the features first. Each of `views`, by default those of x1's size, is treated
    separately. The loss has a part for each domain, and so has the measure: the estimate, shifted so that 0 means no
    information. jsd's cost is linear in the batch, and nce's is its square.
    """

    default_weight = 0.01  # The paper's 0.1 to 1 can swamp the pretext task in a short run.

    def __init__(
        self,
        context: ssltk.Context,
        *,
        estimator: Literal["jsd", "nce"] = "jsd",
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
        stages = [name for name in context.layers if name != "features"] or ["features"]
        self.layer = layer or ("conv4" if "conv4" in stages else stages[max(len(stages) - 2, 0)])
        self.estimator, self.grid, self.detach_map = estimator, grid, detach_map
        self.views = views or [view for view, size in context.views.items() if size == context.size]
        map_dim = self._pooled(torch.zeros(1, *context.layer_shape(self.layer))).shape[1]
        # The critic's first layer on [features, map] is the sum of one layer on each, so no pair is ever joined.
        projection = [nn.Linear(context.feature_dim, projection_dim)] if projection_dim else []
        self.on_features = nn.Sequential(*projection, nn.Linear(projection_dim or context.feature_dim, hidden_dim))
        self.on_map = nn.Linear(map_dim, hidden_dim, bias=False)
        self.critic = nn.Sequential(nn.ReLU(), *ssltk.mlp([hidden_dim, hidden_dim, 1], batch_norm=False))

    def forward(self, step: ssltk.Step) -> ssltk.Term:
        z = step.run(self.on_features, torch.stack([step.features(view) for view in self.views], dim=1))
        maps = torch.stack([self._pooled(step.features(view, self.layer)) for view in self.views], dim=1)
        own_maps = step.run(self.on_map, maps.detach() if self.detach_map else maps)
        maps, domains = step.gather(own_maps), step.gather(step.domains)
        positive = self._score(step, z + own_maps)
        if self.estimator == "jsd":
            partners = next_in_domain(domains)[step.rows]
            estimates = jsd(positive, self._score(step, z + maps[partners])).mean(1)
            usable = partners != torch.arange(len(domains), device=z.device)[step.rows]
            floor = torch.full_like(estimates, -2 * math.log(2))
        else:
            same = step.domains[:, None] == domains
            scores = self._score(step, rearrange(z, "i v h -> i v 1 h") + rearrange(maps, "j v h -> 1 v j h"))
            estimates = nce(positive, scores, rearrange(same, "i j -> i 1 j")).mean(1)
            usable, floor = same.sum(1) > 1, -same.sum(1).log()
        return ssltk.Term(-step.domain_means(estimates, usable), measure=step.domain_means(estimates - floor, usable))

    def _score(self, step: ssltk.Step, joined: Tensor) -> Tensor:
        return step.run(self.critic, joined)[..., 0]

    def _pooled(self, layer: Tensor) -> Tensor:
        if layer.ndim == 4:
            height, width = (min(side, self.grid) for side in layer.shape[2:])
            return rearrange(F.adaptive_avg_pool2d(layer, (height, width)), "b c h w -> b (h w c)")
        if layer.ndim == 3:
            return rearrange(F.adaptive_avg_pool1d(layer.mT, min(layer.shape[1], self.grid**2)), "b c n -> b (c n)")
        return layer


@ssltk.hookimpl
def ssltk_constraints() -> dict[str, type[ssltk.Constraint]]:
    return {"mutual_information": MutualInformation}
