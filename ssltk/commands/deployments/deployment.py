"""What `export` writes. Each kind of task makes one of these."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from ssltk.inference.model import Model


@dataclass(frozen=True)
class Deployment:
    model: Model
    """Its framing and its bands say how to prepare the pixels."""
    module: nn.Module
    """From pixels [batch, channels, height, width], 0 to 1, to a tuple with a tensor for each of `outputs`."""
    outputs: Sequence[str]
    summary: str
    """The outputs, in words."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """What a caller needs to read the outputs."""
    tolerances: Mapping[str, float] = field(default_factory=dict)
    """As shares of their largest value, for the outputs that magnify rounding."""
    answers: Callable[[Sequence[Tensor]], Tensor] | None = None
    """From the outputs to what people act on, such as each image's class. Quantising must leave it as it is."""

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.model.channels, self.model.framing.height, self.model.framing.width

    @property
    def all_metadata(self) -> dict[str, Any]:
        bands = {"bands": self.model.bands.as_json()} if self.model.bands.ranges else {}
        return {"framing": self.model.framing.as_json(), **bands, **self.metadata}
