"""How unlike every labelled class an image is. A linear classifier cannot tell: it is surest far from its labels."""

import math
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssltk.tasks.graph import Projection

AT_THE_EDGE, STEEPNESS, LEAST_DEVIATION = 0.1, 1.5, 0.03
TOWARDS_OTHER_CLASSES, MOST_DEVIATIONS, DEVIATIONS_OF_ANOTHER_KIND = 0.12, 1.5, 3.0


class Likeness(nn.Module):
    """Features [images, dim] to cosines [images, 2, classes] with the classes' means.

    The first are between tightened features, which tell a new class. The second, between plain ones, tell images of
    quite another kind, which may lie in any direction from the centre.
    """

    means: Tensor

    def __init__(self, projection: Projection, features: Tensor, labels: Tensor, classes: int) -> None:
        super().__init__()
        self.projection = projection
        units = self._units(features)
        self.register_buffer(
            "means", F.normalize(units.new_zeros(2, classes, units.shape[2]).index_add_(1, labels, units), dim=2)
        )

    def forward(self, features: Tensor) -> Tensor:
        return (self._units(features) @ self.means.mT).transpose(0, 1)

    def _units(self, features: Tensor) -> Tensor:
        return torch.stack([self.projection(features), F.normalize(features)])


class Strangeness(nn.Module):
    """Features [images, dim] to [images], from 0 to 1. It is `AT_THE_EDGE` where a cosine is at its edge."""

    edges: Tensor
    deviations: Tensor

    def __init__(self, likeness: Likeness, edges: Tensor, deviations: Tensor) -> None:
        super().__init__()
        self.likeness = likeness
        self.register_buffer("edges", edges)
        self.register_buffer("deviations", deviations)

    @classmethod
    def fitted(cls, likeness: Likeness, held_out: Tensor, labels: Tensor) -> Self:
        """From the cosines of held-out labelled images. To the other classes, each is as an image of a new class is."""
        nearest, others = held_out.amax(2), held_out[:, 0].scatter(1, labels[:, None], -1).amax(1)
        usual = nearest.median(0).values
        deviations = (nearest.std(0) * (1 + 2 / len(labels))).clamp(min=LEAST_DEVIATION)
        margin = (TOWARDS_OTHER_CLASSES * (usual[0] - others.median())).clamp(max=MOST_DEVIATIONS * deviations[0])
        return cls(likeness, usual - torch.stack([margin, DEVIATIONS_OF_ANOTHER_KIND * deviations[1]]), deviations)

    def forward(self, features: Tensor) -> Tensor:
        return self.of_cosines(self.likeness(features))

    def of_cosines(self, cosines: Tensor) -> Tensor:
        beyond = ((self.edges - cosines.amax(2)) / self.deviations).amax(1)
        return (STEEPNESS * beyond + math.log(AT_THE_EDGE / (1 - AT_THE_EDGE))).sigmoid()
