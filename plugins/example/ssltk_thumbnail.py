import torch
import torch.nn.functional as F

import ssltk


class Thumbnail(ssltk.Constraint):
    """Keep the colour and layout that invariance would discard: features must predict a `side` px thumbnail."""

    def __init__(self, context: ssltk.Context, *, view: str = "x1", side: int = 4) -> None:
        super().__init__()
        self.view, self.side = view, side
        self.decoder = torch.nn.Linear(context.feature_dim, 3 * side**2)

    def forward(self, step: ssltk.Step) -> torch.Tensor:
        thumbnail = F.adaptive_avg_pool2d(step.views[self.view].pixels, self.side).flatten(1)
        return F.mse_loss(self.decoder(step.features(self.view)).sigmoid(), thumbnail)


@ssltk.hookimpl
def ssltk_constraints() -> dict[str, type[ssltk.Constraint]]:
    return {"thumbnail": Thumbnail}
