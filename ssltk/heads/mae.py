"""The masked autoencoder (He et al., 2022)."""

from typing import Annotated, Any

import torch
import torch.nn.functional as F
from einops import rearrange
from pydantic import Field, PositiveInt
from timm.layers import LayerNorm, build_sincos2d_pos_embed
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from ssltk.contracts.context import Context
from ssltk.contracts.step import Step
from ssltk.contracts.terms import Head
from ssltk.errors import UserError
from ssltk.heads.patch_masks import lowest, patch_size, patches_a_side


class Mae(Head):
    """The encoder sees what is left of x1 when the share `hidden` of its patches is dropped. A decoder draws the rest.

    With `standardize`, each patch is drawn less its mean and over its deviation. It needs a vision transformer.
    """

    replayable = True

    def __init__(
        self,
        context: Context,
        *,
        hidden: Annotated[float, Field(gt=0, lt=1)] = 0.75,
        decoder_dim: Annotated[int, Field(gt=0, multiple_of=4)] = 512,
        decoder_depth: PositiveInt = 8,
        decoder_heads: PositiveInt = 16,
        standardize: bool = True,
    ) -> None:
        super().__init__()
        self.patch, self.hidden, self.standardize = patch_size(context), hidden, standardize
        if decoder_dim % decoder_heads:
            raise UserError(f"decoder_dim ({decoder_dim}) must be a multiple of decoder_heads ({decoder_heads}).")
        self.embed_patches = nn.Linear(context.layer_shape("patches")[-1], decoder_dim)
        self.embed_features = nn.Linear(context.feature_dim, decoder_dim)
        self.mask_token = nn.Parameter(0.02 * torch.randn(decoder_dim))
        blocks = (Block(decoder_dim, decoder_heads, qkv_bias=True) for _ in range(decoder_depth))
        self.blocks: Any = nn.Sequential(*blocks)
        self.draw = nn.Sequential(LayerNorm(decoder_dim), nn.Linear(decoder_dim, context.channels * self.patch**2))

    def forward(self, step: Step) -> Tensor:
        whole = step.views["x1"]
        grid = patches_a_side(whole.pixels.shape[-1], self.patch)
        keep = min(max(round((1 - self.hidden) * grid**2), 1), grid**2 - 1)
        mask = ~lowest(step.random(grid**2), keep)
        step.views["masked"] = whole.masked(mask, keep)
        order = mask.byte().argsort(dim=1, stable=True)  # The seen patches, as the encoder gives them, then the hidden.
        guess = step.run(self._decode, step.features("masked"), step.features("masked", "patches"), order, grid)

        patches = rearrange(whole.pixels, "b c (h p) (w q) -> b (h w) (p q c)", p=self.patch, q=self.patch)
        target = patches.take_along_dim(order[:, keep:, None], dim=1)
        if self.standardize:
            target = (target - target.mean(2, keepdim=True)) / (target.var(2, keepdim=True) + 1e-6).sqrt()
        return F.mse_loss(guess, target)

    def _decode(self, features: Tensor, seen: Tensor, order: Tensor, grid: int) -> Tensor:
        """Attention takes tokens in any order, so each is given its position and none is moved back to its place."""
        keep, dim = seen.shape[1], len(self.mask_token)
        table = build_sincos2d_pos_embed([grid, grid], dim, interleave_sin_cos=True, device=seen.device)
        positions = table[order]
        tokens = [
            self.embed_features(features)[:, None],
            self.embed_patches(seen) + positions[:, :keep],
            self.mask_token + positions[:, keep:],
        ]
        x = torch.cat(tokens, dim=1)
        *blocks, last = self.blocks
        for block in blocks:
            x = block(x)
        x = (x + last.attn(last.norm1(x)))[:, 1 + keep :]  # From here on, nothing reads the seen patches.
        return self.draw(x + last.mlp(last.norm2(x)))
