"""DINOv2 (Oquab et al., 2024): DINO, iBOT (Zhou et al., 2022) and KoLeo."""

from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor

from ssltk.constraints.koleo import koleo
from ssltk.contracts.context import Context
from ssltk.contracts.step import Step
from ssltk.contracts.terms import Term
from ssltk.errors import UserError
from ssltk.heads.dino import GLOBAL_VIEWS, Dino
from ssltk.heads.masking import block_mask, patch_size, patches_a_side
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
        batch_norm: bool = False,
        prototypes_start: Share = 0.01,
        **options: Any,
    ) -> None:
        patch = patch_size(context)
        if hidden[0] > hidden[1]:
            raise UserError(f"hidden is the least and then the most, so write it as {list(hidden[::-1])}.")
        super().__init__(context, batch_norm=batch_norm, prototypes_start=prototypes_start, **options)
        self.register_buffer("patch_centre", torch.zeros_like(self.centre))
        self.patch, self.hidden, self.ibot, self.koleo = patch, hidden, ibot, koleo

    def forward(self, step: Step) -> Term:
        masked = {view: f"masked_{view}" for view in GLOBAL_VIEWS}
        hidden = [self._hide(step, view, masked[view], turn) for turn, view in enumerate(GLOBAL_VIEWS)]
        images = self._image_loss(step, {view: step.projection(masked.get(view, view)) for view in self.views})
        patches = self._patch_loss(step, *(torch.cat(parts) for parts in zip(*hidden, strict=True)))
        spread = torch.stack([koleo(step, step.features(view)) for view in masked.values()]).sum()
        loss = images + self.ibot * patches + self.koleo * spread
        return Term(loss, logs={"dino": images, "ibot": patches, "koleo": spread})

    def after_step(self, step: Step) -> None:
        totals = step.gather(step.cache["dinov2:patch_total"][None]).sum(0)
        self.patch_centre.lerp_(totals / step.gather(step.cache["dinov2:patch_count"]).sum(), 1 - self.centre_momentum)
        super().after_step(step)

    def _hide(self, step: Step, view: str, name: str, turn: int) -> tuple[Tensor, Tensor, Tensor]:
        """Add a masked view. For its hidden patches, give the student's and the teacher's tokens, and their weights."""
        whole = step.views[view]
        grid = patches_a_side(whole.pixels.shape[-1], self.patch)
        rows = range(step.rows.start, step.rows.stop)
        counts = self._count(torch.arange(rows.start, rows.stop, device=whole.pixels.device), turn, grid**2)
        mask = block_mask(step, grid, counts)
        step.views[name] = whole.masked(mask, None)
        total = sum([self._count(row, turn, grid**2) for row in rows])
        places = mask.flatten().byte().argsort(descending=True, stable=True)[:total]
        student = step.features(name, "patches").flatten(0, 1).index_select(0, places)
        teacher = step.target(view, "patches").flatten(0, 1).index_select(0, places)
        return student, teacher, 1 / (counts[places // grid**2] * len(GLOBAL_VIEWS) * len(rows))

    def _count(self, row: Rows, turn: int, patches: int) -> Rows:
        """How many patches a row of the whole batch loses. Steps of the golden ratio cover the range evenly.

        The batch is shuffled, so nothing is gained by a draw, and without one the host knows the total.
        """
        least, most = (max(round(share * patches), 1) for share in self.hidden)
        return (row + turn) % 2 * (least + (most - least + 1) * (row // 2 * 618 % 1000) // 1000)

    def _patch_loss(self, step: Step, student: Tensor, teacher: Tensor, weights: Tensor) -> Tensor:
        teacher = self.target_prototypes(step.run(self.target_projector, teacher))
        step.cache["dinov2:patch_total"] = teacher.sum(0)
        step.cache["dinov2:patch_count"] = teacher.new_full((1,), len(teacher))
        scores = self.prototypes(step.run(self.projector, student), step.progress)
        choices = self._sharpen(step, teacher - self.patch_centre)
        return F.cross_entropy(scores / self.student_temperature, choices, reduction="none") @ weights
