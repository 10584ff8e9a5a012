"""The contract of an encoder."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import safetensors.torch
from PIL import Image
from timm.data import create_transform
from torch import Tensor, nn
from torchvision.transforms import Resize

from ssltk.contracts.context import Context
from ssltk.resizing import resized

WEIGHTS = "model.safetensors"


class Encoder(nn.Module):
    """The network that a run trains and exports."""

    pretrained: bool = False
    """Whether it starts from useful weights, which training should disturb gently."""
    crop_pct: float = 1.0
    """The share of an image's shorter side that evaluation keeps."""
    crop_mode: str = "center"
    interpolation: str = "bicubic"

    def __init__(self, context: Context | None = None) -> None:
        super().__init__()

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        """From RGB in [0, 1], which the encoder normalises itself, to its named layers and "features" [batch, dim]."""
        raise NotImplementedError

    def framing(self, size: int) -> "Framing":
        return Framing(size, self.crop_pct, self.crop_mode, self.interpolation)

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


class Framing:
    """timm's own evaluation transform, stopped before it normalises: image -> uint8 [3, size, size]."""

    def __init__(self, size: int, crop_pct: float, crop_mode: str, interpolation: str) -> None:
        self.size, self.side = size, round(size / crop_pct)
        self.transform = create_transform(
            size, crop_pct=crop_pct, crop_mode=crop_mode, interpolation=interpolation, normalize=False
        )
        if isinstance(resize := self.transform.transforms[0], Resize):
            self.transform.transforms[0] = partial(_resize_faster, resize.size, resize.interpolation.value)

    def __call__(self, image: Image.Image) -> Tensor:
        # A very long, thin image would be enlarged whole before its centre is cut out.
        width, height = image.size
        if max(width, height) > 50 * min(width, height):
            left, top = max(width - 50 * height, 0) // 2, max(height - 50 * width, 0) // 2
            image = image.crop((left, top, width - left, height - top))
        return self.transform(image)


def _resize_faster(size: int | Sequence[int], mode: str, image: Image.Image) -> Tensor:
    """As in torchvision, `size` is the shorter side, or the height and the width."""
    width, height = (int(size * side / min(image.size)) for side in image.size) if isinstance(size, int) else size[::-1]
    return resized(image, width, height, mode).permute(2, 0, 1)


def plain_weights(module: nn.Module) -> dict[str, Tensor]:
    """A state dict as safetensors takes it: on the CPU, not channels-last, and sharing no memory."""
    return {name: value.cpu().contiguous().clone() for name, value in module.state_dict().items()}
