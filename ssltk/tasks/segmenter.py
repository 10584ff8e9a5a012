"""A class for every pixel, from a few masks.

A head reads from each patch the classes of its 4 x 4 cells. A refiner then corrects each pixel. It learns from
the logits of heads that never saw the image, since those are the ones that it will meet.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ssltk import console
from ssltk.contracts.batch import to_floats
from ssltk.contracts.evaluator import Tile
from ssltk.hardware.precision import autocast, choose_precision, without_tf32
from ssltk.inference.groups import deal
from ssltk.tasks.patch_head import PatchHead, shares_by_cell, with_surroundings
from ssltk.tasks.refiner import Refiner

FOLDS, REFINER_FOLDS = 10, 3
"""Each mask teaches the head much, so it has many folds."""
HEAD_STEPS, PATCHES_A_STEP, HEAD_RATE, HEAD_BALANCE = 400, 512, 4e-3, 0.4
HEAD_JACCARD, NOISE = 0.3, 0.7
REFINER_STEPS, PIXELS_A_STEP, REFINER_RATE, REFINER_BALANCE, JACCARD = 400, 1024, 5e-3, 0.3, 2.0
"""A class counts by its share to the power of minus the balance."""
PIXELS_TO_LEARN_FROM, TILES_A_ROUND, MOST_ROUNDS = 200_000, 40, 3


class Segmenter(nn.Module):
    def __init__(self, head: PatchHead, refiner: Refiner) -> None:
        super().__init__()
        self.head, self.refiner = head, refiner

    def forward(self, patches: Tensor, pixels: Tensor) -> Tensor:
        """Probabilities [images, classes, height, width], from [images, rows, columns, dim] and pixels from 0 to 1."""
        logits = self.refiner(self.refiner.cues(self.head(patches), pixels))
        return rearrange(logits, "b h w k -> b k h w").contiguous().softmax(1)

    @torch.no_grad()
    def probabilities(self, patches: Tensor, pixels: Tensor) -> Tensor:
        """Of one tile as it is stored, on the segmenter's device."""
        device = self.head.mean.device
        with without_tf32():
            return self(patches.to(device).float()[None], to_floats(pixels.to(device))[None])[0]

    def confusion(self, tile: Tile) -> Tensor:
        """[true, given], in pixels, without the ignored ones."""
        given, classes = likeliest(self.probabilities(tile.patches, tile.pixels), tile.mask.shape), self.refiner.classes
        pairs = tile.mask.long().clamp(max=classes) * classes + given.cpu()
        return pairs.flatten().bincount(minlength=classes * (classes + 1))[: classes**2].view(classes, classes)


class Fitted(NamedTuple):
    segmenter: Segmenter
    confusion: Tensor | None
    """[true, given], in pixels, by cross-validation. None if the images are all one group."""


def fit_segmenter(images: Sequence[Sequence[Tile]], groups: np.ndarray, classes: int, device: torch.device) -> Fitted:
    """`images` holds each image's tiles, and `groups` each image's group."""
    tiles = [tile for image in images for tile in image]
    owners = np.repeat(groups, [len(image) for image in images])
    honest = len(set(owners)) > 1
    if not honest:  # The parts of one large image still show the refiner what the head gets wrong.
        owners = np.cumsum([not tile.augmented for tile in tiles])
    count = len(set(owners))
    folds = torch.from_numpy(deal(owners, min(count, FOLDS) if count <= 3 * FOLDS else FOLDS // 2 + 1))
    with torch.random.fork_rng(devices=[]), torch.enable_grad(), without_tf32():
        torch.default_generator.manual_seed(0)
        fitting = _Fitting(tiles, folds, classes, device)
        segmenter, confusion = fitting.run()
    return Fitted(segmenter.eval(), confusion if honest else None)


def likeliest(probabilities: Tensor, size: Sequence[int]) -> Tensor:
    """Classes [height, width], uint8, from [classes, ...] stretched to that size. One class is held at a time."""
    planes = (F.interpolate(plane[None, None], size, mode="bilinear")[0, 0] for plane in probabilities)
    best = next(planes)
    classes = torch.zeros_like(best, dtype=torch.uint8)
    for index, plane in enumerate(planes, start=1):
        classes.masked_fill_(plane > best, index)
        torch.maximum(best, plane, out=best)
    return classes


def ious(confusion: Tensor) -> Tensor:
    """[classes], with NaN for one that no true mask has."""
    true, both = confusion.sum(1), confusion.diag().double()
    return (both / (true + confusion.sum(0) - both)).masked_fill(true == 0, torch.nan)


class _Fitting:
    """The data stays on the CPU, and each step's rows go to the device."""

    def __init__(self, tiles: list[Tile], folds: Tensor, classes: int, device: torch.device) -> None:
        self.tiles, self.folds, self.classes, self.device = tiles, folds, classes, device
        self.areas = torch.stack([tile.mask.flatten().bincount(minlength=256)[:classes] for tile in tiles]).float()
        self.shares = (self.areas.sum(0) / self.areas.sum()).clamp(min=1e-6)
        self.head_weights = (self.shares**-HEAD_BALANCE).to(device)
        # Under the noise that they get, the patches lose nothing to bf16.
        self.dtype = torch.bfloat16 if choose_precision("auto", device.type) == "bf16" else torch.float32
        self.patches, self.mean, self.deviation = _standardised(tiles, self.dtype)
        self.noise = (NOISE * torch.randn(8 * PATCHES_A_STEP, len(self.mean))).to(device, self.dtype)
        self.targets = torch.stack([shares_by_cell(tile, classes) for tile in tiles])
        self.rounds = min(max(len(tiles) / TILES_A_ROUND, 1), MOST_ROUNDS)
        self.untrained = Refiner(classes).to(device)
        self.tested = folds.unique().tolist() if folds.any() else []

    def run(self) -> tuple[Segmenter, Tensor]:
        confusion = torch.zeros(self.classes, self.classes, dtype=torch.long)
        with console.progress("fitting", len(self.tested) + len(self.tested[:REFINER_FOLDS])) as advance:
            head, heads = self.head(torch.ones_like(self.folds, dtype=torch.bool)), {}
            for fold in self.tested:
                heads[fold] = self.head(self.folds != fold)
                advance(1)
            held_out = [heads.get(fold, head) for fold in self.folds.tolist()]
            # From a head that never saw one of a tile's classes, the refiner would learn to distrust that class.
            teachers = [held_out[row] if self.is_familiar(row) else head for row in range(len(self.tiles))]
            samples = [self.sample(*pair) for pair in zip(self.tiles, teachers, strict=True)]
            parts = (self.folds % REFINER_FOLDS).tolist()
            for part in self.tested[:REFINER_FOLDS]:
                refiner = self.refiner([sample for sample, own in zip(samples, parts, strict=True) if own != part])
                for tile, own, its_head in zip(self.tiles, parts, held_out, strict=True):
                    if own == part and not tile.augmented:
                        confusion += Segmenter(its_head, refiner).confusion(tile)
                advance(1)
        return Segmenter(head, self.refiner(samples)), confusion

    def is_familiar(self, row: int) -> bool:
        return bool(self.areas[self.folds != self.folds[row]].sum(0)[self.areas[row] > 0].all())

    def head(self, used: Tensor) -> PatchHead:
        """Patches are drawn by their classes' weights. Noise keeps it from learning a few images by heart."""
        weights, steps = self.head_weights.cpu(), round(HEAD_STEPS * self.rounds)
        patches, targets = self.patches.flatten(0, 1), self.targets.flatten(0, 1)
        importance = (self.targets.mean(-1, dtype=torch.float32) @ weights * used[:, None]).flatten() + 1e-12
        draws = torch.multinomial(importance, steps * PATCHES_A_STEP, replacement=True)
        prior = (self.areas[used].sum(0) * weights + 1).log()
        head = PatchHead(self.mean, self.deviation, prior - prior.max()).to(self.device)

        def loss(rows: Tensor) -> Tensor:
            noise = self.noise.narrow(0, int(torch.randint(len(self.noise) - len(rows), ())), len(rows))
            with autocast(self.device, self.dtype):
                logits = head.of_standardised(patches.index_select(0, rows).to(self.device) + noise)
            true, areas = targets[rows].float().to(self.device), (1 / importance[rows, None, None]).to(self.device)
            logs = logits.float().view(true.shape).log_softmax(1)
            given = logs.exp() * true.sum(1, keepdim=True)
            jaccard = _jaccard_loss((areas * given * true).sum((0, 2)), (areas * (given + true)).sum((0, 2)))
            entropy = -(areas * self.head_weights[:, None] * true * logs).sum(1).mean()
            return entropy + HEAD_JACCARD * jaccard

        _train(head, loss, draws.split(PATCHES_A_STEP), HEAD_RATE)
        return head

    def sample(self, tile: Tile, head: PatchHead) -> tuple[Tensor, Tensor, Tensor]:
        """Some pixels' cues and classes, with the rare classes more often, and how many pixels each stands for."""
        labels, count = tile.mask.flatten().long(), PIXELS_TO_LEARN_FROM // len(self.tiles)
        chances = F.pad(self.shares**-0.5, (0, 256 - self.classes))[labels]
        rows = torch.multinomial(chances, count, replacement=True) if chances.any() else labels[:0]
        logits = head(tile.patches.to(self.device).float()[None])
        found = self.untrained.cues(logits, to_floats(tile.pixels.to(self.device))[None])[0].flatten(0, 1)
        found = found[rows.to(self.device)].cpu()
        return found, labels[rows], chances.mean() / chances[rows]

    def refiner(self, samples: list[tuple[Tensor, Tensor, Tensor]]) -> Refiner:
        """On the cross-entropy and one minus a soft mean IoU."""
        inputs, labels, areas = (torch.cat(parts).to(self.device) for parts in zip(*samples, strict=True))
        refiner = Refiner(self.classes).to(self.device)
        weights, truths = (self.shares**-REFINER_BALANCE).to(self.device), torch.eye(self.classes, device=self.device)

        def loss(rows: Tensor) -> Tensor:
            logs, true, area = refiner(inputs[rows]).log_softmax(1), truths[labels[rows]], areas[rows]
            counts, given = area * (true @ weights), logs.exp()
            jaccard = _jaccard_loss(area @ (given * true), area @ (given + true))
            return -(counts @ (true * logs)).sum() / counts.sum() + JACCARD * jaccard

        steps = round(REFINER_STEPS * self.rounds) if len(labels) else 0
        draws = torch.randint(max(len(labels), 1), (steps, PIXELS_A_STEP)).to(self.device)
        _train(refiner, loss, draws, REFINER_RATE)
        return refiner


def _jaccard_loss(both: Tensor, total: Tensor) -> Tensor:
    """One less the soft mean IoU, from each class's intersection, and the sum of its true and its given area."""
    return (1 - both / (total - both + 1e-3)).mean()


def _standardised(tiles: list[Tile], dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """[tiles, patches, dim] in 16 bits, with their mean and deviation."""

    def widened(tile: Tile) -> Tensor:
        return with_surroundings(tile.patches.float()[None]).flatten(0, 2)

    variances, means = map(torch.stack, zip(*(torch.var_mean(widened(x), dim=0) for x in tiles), strict=True))
    mean, deviation = means.mean(0), (variances.mean(0) + means.var(0, correction=0)).sqrt()
    deviation = deviation + 0.01 * deviation.mean() + 1e-6
    stored = torch.bfloat16 if dtype == torch.bfloat16 else torch.float16
    patches = torch.empty(len(tiles), *widened(tiles[0]).shape, dtype=stored)
    for row, tile in enumerate(tiles):
        patches[row] = (widened(tile) - mean) / deviation
    return patches, mean, deviation


def _train(module: nn.Module, loss: Callable[[Tensor], Tensor], batches: Iterable[Tensor], rate: float) -> None:
    """AdamW, with a short warm-up and a linear decay."""
    batches = list(batches)
    optimizer = torch.optim.AdamW(module.parameters(), rate, weight_decay=0.05, fused=True)
    for step, rows in enumerate(batches):
        optimizer.param_groups[0]["lr"] = rate * min((step + 1) / 10, 1) * (1 - step / len(batches))
        loss(rows).backward()
        optimizer.step()
        optimizer.zero_grad()
    module.requires_grad_(False)
