"""The time of a head's step, against the same method from lightly's parts, on the same encoder, views and widths.

A step is the forward and backward passes and the update of any average or queue. The optimiser would be the same.
"""

import argparse
import copy
from collections.abc import Callable

import timm
import torch
import torch.nn.functional as F
from lightly import loss
from lightly.models import modules, utils
from torch import Tensor, nn

import ssltk
from measuring import alternate, table
from ssltk.hardware.precision import cpu_has_bf16
from ssltk.registry import Registry
from ssltk.testing.trial import Trial

BATCH, SIZE, SMALL, PATCH = 32, 64, 32, 8
CNN = {"model": "resnet18", "args": {}}
VIT = {"model": "vit_tiny_patch16_224", "args": {"patch_size": PATCH, "depth": 4}}
DTYPE = torch.bfloat16 if cpu_has_bf16() else torch.float32


class Swav(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.online = nn.Sequential(encoder, modules.SwaVProjectionHead(encoder.num_features, 2048, 128))
        self.prototypes, self.criterion = modules.SwaVPrototypes(128, 3000), loss.SwaVLoss()

    def forward(self, views: list[Tensor]) -> Tensor:
        self.prototypes.normalize()
        scores = [self.prototypes(F.normalize(self.online(view))) for view in views]
        return self.criterion(scores[:2], scores[2:])


class Nnclr(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        layers = [(encoder.num_features, 2048, nn.BatchNorm1d(2048), nn.ReLU()), (2048, 256, nn.BatchNorm1d(256), None)]
        self.online = nn.Sequential(encoder, modules.heads.ProjectionHead(layers))
        self.predictor, self.criterion = modules.NNCLRPredictionHead(256, 4096, 256), loss.NTXentLoss(0.1)
        self.bank = modules.NNMemoryBankModule((32768, 256))

    def forward(self, views: list[Tensor]) -> Tensor:
        z1, z2 = (self.online(view) for view in views)
        first, second = self.bank(z1.detach()), self.bank(z2.detach(), update=True)
        return (self.criterion(first, self.predictor(z2)) + self.criterion(second, self.predictor(z1))) / 2


class Lejepa(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.online = nn.Sequential(encoder, modules.LeJEPAProjectionHead(encoder.num_features))
        self.criterion = loss.LeJEPALoss()

    def forward(self, views: list[Tensor]) -> Tensor:
        large, small = (self.online(torch.cat(group)).unflatten(0, (-1, BATCH)) for group in (views[:2], views[2:]))
        return self.criterion(global_proj=large, local_proj=small)


class Mae(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder, self.tokens = modules.MaskedVisionTransformerTIMM(encoder), 1 + (SIZE // PATCH) ** 2
        self.embed, self.draw = nn.Linear(encoder.num_features, 128), nn.Linear(128, 3 * PATCH**2)
        self.decoder = modules.MaskedVisionTransformerDecoderTIMM(self.tokens - 1, 128, depth=2, num_heads=4)

    def forward(self, views: list[Tensor]) -> Tensor:
        kept, hidden = utils.random_token_mask((BATCH, self.tokens), 0.75)
        seen = self.embed(self.encoder.encode(views[0], idx_keep=kept))
        tokens = utils.set_at_index(seen.new_zeros(BATCH, self.tokens, 128), kept, seen)
        guess = self.draw(utils.get_at_index(self.decoder(tokens, idx_mask=hidden), hidden))
        target = utils.get_at_index(utils.patchify(views[0], PATCH), hidden - 1)
        return F.mse_loss(guess, utils.normalize_mean_var(target))


class Dinov2(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        head = modules.DINOv2ProjectionHead(encoder.num_features, output_dim=4096)
        self.student = nn.ModuleList([modules.MaskedVisionTransformerTIMM(encoder), head])
        self.teacher = nn.ModuleList(
            [copy.deepcopy(self.student[0]), modules.DINOv2ProjectionHead(encoder.num_features, output_dim=4096)]
        ).requires_grad_(False)
        self.dino, self.ibot, self.koleo = loss.DINOLoss(4096), loss.IBOTPatchLoss(4096), loss.KoLeoLoss()

    def forward(self, views: list[Tensor]) -> Tensor:
        utils.update_momentum(self.student, self.teacher, 0.996)
        (encoder, head), (target_encoder, target_head) = self.student, self.teacher
        large, blocks = torch.cat(views[:2]), utils.random_block_mask((2 * BATCH, SIZE // PATCH, SIZE // PATCH))
        mask = F.pad(blocks.flatten(1), (1, 0))
        theirs, own = target_encoder.encode(large), encoder.encode(large, mask=mask)
        images = head(torch.cat([own[:, 0], encoder.encode(torch.cat(views[2:]))[:, 0]]))
        return (
            self.dino(target_head(theirs[:, 0]).chunk(2), images.chunk(len(views)))
            + self.ibot(target_head(theirs[mask]), head(own[mask]), blocks)
            + 0.1 * sum(self.koleo(features) for features in own[:, 0].chunk(2))
        )


# lightly's model, the encoder, the head's options, and the numbers of large and small views.
METHODS = {
    "swav": (Swav, CNN, {}, 2, 4),
    "nnclr": (Nnclr, CNN, {}, 2, 0),
    "lejepa": (Lejepa, VIT, {}, 2, 4),
    "mae": (Mae, VIT, {"decoder_dim": 128, "decoder_depth": 2, "decoder_heads": 4}, 1, 0),
    "dinov2": (Dinov2, VIT, {}, 2, 4),
}


def steps_of(name: str) -> dict[str, Callable[[], None]]:
    peer, encoder, options, large, small = METHODS[name]
    table = {"size": SIZE, "count": large} | ({"each": {"local": {"size": SMALL, "count": small}}} if small else {})
    changes = {"views": table, "encoder": {"name": "timm", **encoder}, "head": {"name": name, **options}}
    method = Trial(Registry(), changes, DTYPE).rehearsed()
    views = {view: ssltk.View(torch.rand(BATCH, 3, side, side)) for view, side in method.context.views.items()}
    objective, inputs = method.objective, (views, torch.full((BATCH,), -1), torch.full((BATCH,), -1), torch.tensor(0.5))
    sizes = {"img_size": SIZE, "dynamic_img_size": bool(small)} if encoder is VIT else {}
    model = peer(timm.create_model(encoder["model"], num_classes=0, **encoder["args"], **sizes))
    model.to(memory_format=torch.channels_last)
    pixels = [view.pixels.contiguous(memory_format=torch.channels_last) for view in views.values()]

    def with_ssltk() -> None:
        outcome = objective(*inputs)
        outcome.loss.backward()
        objective.after_step(ssltk.Step(objective, *inputs, cache=outcome.cache), outcome.measures)
        objective.zero_grad()

    def with_lightly() -> None:
        with torch.autocast("cpu", DTYPE, enabled=DTYPE is torch.bfloat16):
            total = model(pixels)
        total.backward()
        model.zero_grad()

    return {"ssltk": with_ssltk, "lightly": with_lightly}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("heads", nargs="*", default=list(METHODS))
    arguments, rows = parser.parse_args(), []
    for name in arguments.heads:
        ours, theirs = alternate(steps_of(name), arguments.rounds).values()
        rows.append([f"`{name}`", f"{1000 * ours:.0f}", f"{1000 * theirs:.0f}", f"{ours / theirs:.2f}"])
    print(table(["head", "ssltk, ms", "lightly, ms", "ratio"], rows))


if __name__ == "__main__":
    main()
