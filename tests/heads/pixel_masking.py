"""A plugin that masks pixels, draws with torch.rand and runs the encoder itself, with no help from `Step`."""

import torch
from einops import rearrange, repeat
from torch import nn

import ssltk


class Masked(ssltk.Head):
    def __init__(self, context: ssltk.Context, *, patch: int = 16, hidden: float = 0.6) -> None:
        super().__init__()
        self.layer = [name for name in context.layers if name != "features"][-1]
        self.patch, self.grid, self.hidden = patch, context.size // patch, hidden
        self.decoder = nn.Linear(context.layer_shape(self.layer)[-1], 3 * patch**2)

    def forward(self, step: ssltk.Step) -> torch.Tensor:
        pixels = step.views["x1"].pixels
        mask = (torch.rand(len(pixels), self.grid, self.grid, device=pixels.device) < self.hidden).float()
        mask = repeat(mask, "b h w -> b 1 (h p) (w q)", p=self.patch, q=self.patch)
        tokens = step.run(step.encoder, pixels * (1 - mask) + 0.5 * mask)[self.layer][:, -(self.grid**2) :]
        guess = rearrange(self.decoder(tokens), "b (h w) (c p q) -> b c (h p) (w q)", h=self.grid, c=3, p=self.patch)
        return ((guess - pixels).abs() * mask).mean() / self.hidden


@ssltk.hookimpl
def ssltk_heads() -> dict[str, type]:
    return {"masked": Masked}
