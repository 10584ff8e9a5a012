"""The contract of an encoder."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, Self

import safetensors.torch
import torch
from torch import Tensor, nn

from ssltk.contracts.context import Context
from ssltk.errors import UserError

WEIGHTS = "model.safetensors"
FramingName = Literal["auto", "centre", "whole"]


class Encoder(nn.Module):
    """The network that a run trains and exports."""

    replayable: bool = False
    """Whether it keeps no state in Python and reads no tensor's value, so that a step may be recorded and replayed."""
    pretrained: bool = False
    """Whether it starts from useful weights, which training should disturb gently."""
    size: int = 0
    """The side at which it is scored and exported. 0 stands for the first view's."""
    frame: tuple[int, int] | None = None
    """The height and width at which it is scored, if that is no square. `size` is the longer of them."""
    patch_size: int | None = None
    """The side of the square patches that `forward_masked` can hide, if it has any."""
    crop_pct: float = 1.0
    """The share of an image's shorter side that evaluation keeps."""
    crop_mode: str = "center"
    border: tuple[float, ...] = (0.485, 0.456, 0.406)
    """Each channel's value around an image, where `crop_mode` is "border"."""
    interpolation: str = "bicubic"
    framing: FramingName = "auto"
    """ "centre" cuts each image as above, "whole" stretches it, and "auto" stretches one over twice as long as wide."""

    def __init__(self, context: Context | None = None) -> None:
        super().__init__()
        self.extras: dict[str, Any] = {}
        """JSON values that are exported and loaded with the weights, such as the bands' ranges."""

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        """From pixels in [0, 1], which it normalises itself, to its named layers and "features" [batch, dim]."""
        raise NotImplementedError

    def forward_masked(self, pixels: Tensor, mask: Tensor, keep: int | None) -> dict[str, Tensor]:
        """`forward` without the patches at which `mask` [batch, patches] is true.

        With `keep`, each image has that many visible patches, and the layers hold only those, in their order. Without
        it the hidden patches are replaced, and the layers keep their shapes.
        """
        raise no_patches(type(self).__name__)

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Rates for some of the parameters: "params" with an "lr_scale", which multiplies the encoder's rate."""
        return []

    def no_weight_decay(self) -> set[str]:
        """The names of parameters that are exempt from decay as biases and norms are, such as a table of positions."""
        return set()

    def start(self) -> "Encoder":
        """The encoder that training has to beat. It is asked for before the first step."""
        return self

    def finished(self, images: Iterable[Tensor]) -> "Encoder":
        """The encoder to export and score after the last step. A change belongs in a copy, since a run may go on.

        `images` are batches of a sample of the training set, framed as evaluation frames them, and read on demand.
        """
        return self

    @classmethod
    def view_size(cls, options: dict[str, Any], image_side: int | None, device: torch.device) -> int:
        """What views.size = "auto" stands for, given the recipe's options and the images' longest side, if known."""
        return min(image_side or 224, 96 if device.type == "cpu" else 224)

    def export(self, folder: Path) -> None:
        """Write the weights into an existing folder."""
        safetensors.torch.save_file(plain_weights(self), folder / WEIGHTS)

    @classmethod
    def load(cls, folder: Path, context: Context, options: dict[str, Any]) -> Self:
        """Rebuild what `export` wrote. `options` are those of the recipe that trained it."""
        encoder = cls(context, **options)
        encoder.load_state_dict(safetensors.torch.load_file(folder / WEIGHTS))
        return encoder

    def snippet(self, folder: Path) -> list[str]:
        """Lines of Python that load an export."""
        return ["import safetensors.torch", f"weights = safetensors.torch.load_file({str(folder / WEIGHTS)!r})"]


def no_patches(encoder: str) -> UserError:
    return UserError(
        f"hides patches, and the encoder ({encoder}) has none to hide. "
        "Choose a vision transformer, as in encoder.model=vit_small_patch16_224."
    )


def plain_weights(module: nn.Module) -> dict[str, Tensor]:
    """A state dict as safetensors takes it: on the CPU, not channels-last, and sharing no memory."""
    return {name: value.cpu().contiguous().clone() for name, value in module.state_dict().items()}
