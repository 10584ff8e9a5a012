"""Hide some of a vision transformer's patches, inside the model's own forward pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from timm.layers import PatchEmbed
from timm.models import Eva, VisionTransformer
from torch import Tensor, nn

from ssltk.encoders.backbone import Backbone
from ssltk.errors import UserError


def patch_side(model: nn.Module) -> int | None:
    """The side of the patches, if the model begins by cutting an image into squares that do not overlap."""
    if isinstance(model, Backbone):
        return model.patch_side
    embedding = getattr(model, "patch_embed", None) or getattr(model, "stem", None)
    if isinstance(embedding, PatchEmbed) and len(set(embedding.patch_size)) == 1:
        return embedding.patch_size[0]
    return None


class Masking:
    """Replaces hidden patches' embeddings by zeros, or drops their tokens once they have their positions.

    Zeros serve as well as a learned mask token, which the embedding's bias and the positions can stand in for, and so
    the model gains no parameter that timm could not load.
    """

    def __init__(self, model: Any) -> None:
        self.prefix = getattr(model, "num_prefix_tokens", 0)
        self.replaced: Tensor | None = None
        self.kept: Tensor | None = None
        (getattr(model, "patch_embed", None) or model.stem).register_forward_hook(self._replace)
        # `patch_drop` is where timm drops random patches. Eva also wants their indices, for its rotary positions.
        self.can_drop = True
        if isinstance(model, VisionTransformer) and isinstance(model.patch_drop, nn.Identity):
            model.patch_drop.register_forward_hook(self._drop_as_hook)
        elif isinstance(model, Eva) and model.patch_drop is None:
            model.patch_drop = self._drop
        else:
            self.can_drop = False

    @contextmanager
    def hiding(self, mask: Tensor, keep: int | None) -> Iterator[None]:
        if keep is None:
            self.replaced = mask
        elif self.can_drop:
            self.kept = mask.int().sort(dim=1, stable=True).indices[:, :keep]
        else:
            raise UserError(
                "drops hidden patches, and this encoder needs all of its tokens. "
                "Choose a plain vision transformer of timm (vit_*, deit_* or eva*), with no patch_drop_rate."
            )
        try:
            yield
        finally:
            self.replaced = self.kept = None

    def _replace(self, module: nn.Module, inputs: Any, embeddings: Tensor) -> Tensor:
        if self.replaced is None:
            return embeddings
        if isinstance(module, nn.Conv2d):
            return embeddings.masked_fill(self.replaced.reshape(-1, 1, *embeddings.shape[2:]), 0)
        return embeddings.masked_fill(self.replaced.reshape(*embeddings.shape[:-1], 1), 0)

    def _drop(self, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.kept is None:
            return tokens, None
        visible = tokens[:, self.prefix :].gather(1, self.kept[..., None].expand(-1, -1, tokens.shape[-1]))
        return torch.cat([tokens[:, : self.prefix], visible], dim=1), self.kept

    def _drop_as_hook(self, module: nn.Module, inputs: Any, tokens: Tensor) -> Tensor:
        return self._drop(tokens)[0]


def check_divides(patch: int, side: int, what: str) -> None:
    if side % patch:
        below = side - side % patch
        sizes = f"{below} or {below + patch}" if below else str(patch)
        raise UserError(
            f"{what} {side} px, which the encoder's patches of {patch} px do not divide, so it would not see the last "
            f"{side % patch} rows and columns. Choose a size of {sizes}."
        )
