"""DINOv2 (Oquab et al., 2024): DINO, iBOT (Zhou et al., 2022) and KoLeo."""

from typing import TypeVar

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from ssltk.constraints.koleo import koleo
from ssltk.contracts.batch import View
from ssltk.contracts.context import Context
from ssltk.contracts.step import Step
from ssltk.contracts.terms import Term
from ssltk.errors import UserError
from ssltk.heads.dino import GLOBAL_VIEWS, Dino
from ssltk.heads.patch_masks import block_mask, patch_size, patches_a_side
from ssltk.heads.siamese import chosen_views
from ssltk.recipe.options import Share

Rows = TypeVar("Rows", int, Tensor)


class DinoV2(Dino):
    """dino, plus `ibot` x the same loss at hidden patches, plus `koleo` x KoLeo on each of x1 and x2.

    For the student, each image has blocks of patches replaced in either x1 or x2, and their share lies in the range
    `hidden`. Patches and images share the projector and the prototypes. It needs a vision transformer.
    """

    replayable = True
    patch_centre: Tensor

    def __init__(
        self,
        context: Context,
        *,
        hidden: tuple[Share, Share] = (0.1, 0.5),
        ibot: NonNegativeFloat = 1.0,
        koleo: NonNegativeFloat = 0.1,
        hidden_dim: PositiveInt = 2048,
        projection_dim: PositiveInt = 256,
        prototypes: PositiveInt = 4096,
        momentum: Share = 0.992,
        teacher_temperature: PositiveFloat = 0.07,
        temperature_warmup: Share = 0.3,
        prototypes_start: Share = 0.01,
    ) -> None:
        patch = patch_size(context)
        if len({context.views.get(view) for view in GLOBAL_VIEWS}) > 1:
            raise UserError("needs two large views, x1 and x2, of one size. Set views.count = 2, with one views.size.")
        if hidden[0] > hidden[1]:
            raise UserError(f"hidden is the least and then the most, so write it as {list(hidden[::-1])}.")
        super().__init__(
            context,
            hidden_dim=hidden_dim,
            projection_dim=projection_dim,
            prototypes=prototypes,
            batch_norm=False,  # Its statistics would mix patches with images, in numbers that differ by process.
            momentum=momentum,
            teacher_temperature=teacher_temperature,
            temperature_warmup=temperature_warmup,
            prototypes_start=prototypes_start,
        )
        self.register_buffer("patch_centre", torch.zeros_like(self.centre))
        self.views = [*GLOBAL_VIEWS, *(view for view in chosen_views(context) if view not in GLOBAL_VIEWS)]
        self.patch, self.hidden, self.ibot, self.koleo = patch, hidden, ibot, koleo

    def forward(self, step: Step) -> Term:
        places, weights = self._hide(step)
        large = step.features("masked")
        features = torch.cat([large, *(step.features(view) for view in self.views[len(GLOBAL_VIEWS) :])])
        patches = step.features("masked", "patches").flatten(0, 1).index_select(0, places)
        z = step.run(self.projector, torch.cat([features, patches]))
        images, patches = step.run(self.prototypes, z, step.progress).split([len(features), len(places)])

        target_patches = step.target("global", "patches").flatten(0, 1).index_select(0, places)
        t = step.run(self.target_projector, torch.cat([step.target("global", "features"), target_patches]))
        target_images, target_patches = step.run(self.target_prototypes, t).split([len(large), len(places)])

        by_view = (-1, len(large) // len(GLOBAL_VIEWS))
        logs = {
            "dino": self._image_loss(step, images.unflatten(0, by_view), target_images.unflatten(0, by_view)),
            "ibot": self._patch_loss(step, patches, target_patches) @ weights,
            "koleo": torch.stack([koleo(step, view) for view in large.unflatten(0, by_view)]).sum(),
        }
        return Term(logs["dino"] + self.ibot * logs["ibot"] + self.koleo * logs["koleo"], logs=logs)

    def after_step(self, step: Step) -> None:
        mean = step.gather(step.cache["dinov2:sum"]).sum(0) / step.gather(step.cache["dinov2:count"]).sum()
        self.patch_centre.lerp_(mean, 1 - self.centre_momentum)
        super().after_step(step)

    def _hide(self, step: Step) -> tuple[Tensor, Tensor]:
        """Join x1 and x2 as the views "global" and "masked". Give the hidden patches' flat places and their weights."""
        pixels = torch.cat([step.views[view].pixels for view in GLOBAL_VIEWS])
        grid = patches_a_side(pixels.shape[-1], self.patch)
        rows = torch.arange(step.rows.start, step.rows.stop, device=pixels.device)
        counts = [self._count(rows, grid**2) * (rows % 2 == turn) for turn in (0, 1)]
        mask = torch.cat([block_mask(step, grid, count) for count in counts])
        step.views["global"], step.views["masked"] = View(pixels), View(pixels, mask=mask)
        total = sum([self._count(row, grid**2) for row in range(step.rows.start, step.rows.stop)])
        places = mask.flatten().byte().argsort(descending=True, stable=True)[:total]
        return places, 1 / (len(pixels) * torch.cat(counts)[places // grid**2])

    def _count(self, row: Rows, patches: int) -> Rows:
        """How many patches a row of the whole batch loses. Steps of the golden ratio cover the range evenly.

        The batch is shuffled, so nothing is gained by a draw, and without one the host knows the total.
        """
        least, most = (max(round(share * patches), 1) for share in self.hidden)
        return least + (most - least + 1) * (row * 618 % 1000) // 1000

    def _patch_loss(self, step: Step, student: Tensor, teacher: Tensor) -> Tensor:
        step.cache["dinov2:sum"] = teacher.sum(0, keepdim=True)
        step.cache["dinov2:count"] = teacher.new_full((1,), len(teacher))
        choices = self._sharpen(step, teacher - self.patch_centre)
        return F.cross_entropy(student / self.student_temperature, choices, reduction="none")
