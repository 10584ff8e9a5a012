"""Two views' patches must agree where they show the same place. It uses only ssltk's public names."""

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from ssltk import Constraint, Context, Step, Term, UserError


class PatchConsistency(Constraint):
    """A patch must be near the same other patches as its place is in another view, as in NeCo (Pariza et al., 2025).

    The others are `references` patches of each image in the batch. The loss is the cross-entropy of the softmaxes over
    the cosines to them, as in ReSSL (Zheng et al., 2021), for the places that both `views` show, and both ways. The
    target has no gradient, and its lower temperature keeps the patches from becoming alike.
    """

    replayable = True

    def __init__(
        self,
        context: Context,
        *,
        views: tuple[str, str] | None = None,
        layer: str = "patches",
        references: PositiveInt = 16,
        temperature: PositiveFloat = 0.1,
        target_temperature: PositiveFloat = 0.07,
    ) -> None:
        super().__init__()
        self.views, self.layer, self.references = views or tuple(context.views)[:2], layer, references
        self.temperature, self.target_temperature = temperature, target_temperature
        if len(set(self.views)) < 2:
            raise UserError(f"compares two views, and has only {self.views[0]}. Set views.count to 2 or more.")
        if len(context.layer_shape(layer)) < 2:
            raise UserError(f"compares patches, and the layer '{layer}' is one vector for each image. Name another.")

    def forward(self, step: Step) -> Term:
        maps = [_as_map(step.features(view, self.layer)) for view in self.views]
        losses, shares = [], []
        for own, other in ((0, 1), (1, 0)):
            grid = step.views[self.views[own]].grid_in(step.views[self.views[other]], *maps[own].shape[2:])
            shown = (grid.abs().amax(-1) <= 1).flatten(1).float()
            loss = self._cross_entropy(step, maps[own], maps[other].detach(), grid)
            losses.append(((loss * shown).sum(1) / shown.sum(1).clamp(min=1)).mean())
            shares.append(shown.mean())
        return Term(torch.stack(losses).mean(), logs={"overlap": torch.stack(shares).mean()})

    def _cross_entropy(self, step: Step, own: Tensor, other: Tensor, grid: Tensor) -> Tensor:
        """[batch, patches], from maps [batch, dim, rows, columns]."""
        patches = _unit_patches(other)
        count = min(self.references, patches.shape[1])
        chosen = step.random(patches.shape[1]).topk(count).indices
        references = step.gather(patches.take_along_dim(chosen[..., None], dim=1)).flatten(0, 1)
        same_place = _unit_patches(F.grid_sample(other, grid, padding_mode="border", align_corners=False))
        target = (same_place @ references.T / self.target_temperature).softmax(-1)
        return -(target * (_unit_patches(own) @ references.T / self.temperature).log_softmax(-1)).sum(-1)


def _as_map(layer: Tensor) -> Tensor:
    """A transformer's stages begin with its class token and its registers."""
    if layer.ndim == 4:
        return layer
    side = math.isqrt(layer.shape[1])
    return rearrange(layer[:, -side * side :], "b (h w) c -> b c h w", h=side)


def _unit_patches(maps: Tensor) -> Tensor:
    return F.normalize(rearrange(maps, "b c h w -> b (h w) c"), dim=-1)
