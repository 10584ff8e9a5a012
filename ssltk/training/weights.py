"""A term's weight: fixed, ramped, or a Lagrange multiplier that dual ascent moves until a bound is met."""

import torch
from torch import Tensor, nn

from ssltk.hardware import distributed
from ssltk.recipe.settings import Weighting

# The floor keeps a term's own critic learning. At 0 its measure would go stale.
SMALLEST, LARGEST = 0.01, 100.0


class Weight(nn.Module):
    multiplier: Tensor

    def __init__(self, settings: Weighting) -> None:
        super().__init__()
        self.settings = settings
        self.bounded = settings.at_most is not None or settings.at_least is not None
        self.register_buffer("multiplier", torch.tensor(float(settings.weight)))

    def fit(self, shape: torch.Size) -> None:
        """Give each part of a bounded term a multiplier of its own."""
        if self.bounded:
            self.multiplier = self.multiplier.expand(shape).clone()

    def forward(self, progress: Tensor) -> Tensor:
        ramp = self.settings.ramp
        return self.multiplier * (progress / ramp).clamp(max=1) if ramp else self.multiplier

    def ascend(self, measure: Tensor) -> None:
        measure = distributed.average(measure)
        at_most, at_least = self.settings.at_most, self.settings.at_least
        violation = measure - at_most if at_most is not None else (at_least or 0) - measure
        self.multiplier.add_(violation, alpha=self.settings.dual_rate).clamp_(SMALLEST, LARGEST)

    def reset_if_fixed(self) -> None:
        """A checkpoint holds the multiplier, but the recipe may have lowered it since."""
        if not self.bounded:
            self.multiplier.fill_(self.settings.weight)
