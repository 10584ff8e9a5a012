"""Fit a segmenter on a source's masks, and say what to expect of it. `segment` and `export` share this."""

from dataclasses import dataclass

import torch

from ssltk import console
from ssltk.commands.dense.model import dense_model, skipping
from ssltk.commands.settings import Settings
from ssltk.data.masks import IGNORE, Legend
from ssltk.data.sources import Source
from ssltk.data.unreadable import Skipped
from ssltk.errors import UserError
from ssltk.inference.groups import groups
from ssltk.inference.patch_reader import table_of
from ssltk.inference.tiles import Survey, Tiler, check_classes
from ssltk.tasks.segmenter import Segmenter, fit_segmenter, ious

MOST_NAMED = 12


@dataclass(frozen=True)
class Learned:
    segmenter: Segmenter
    tiler: Tiler
    legend: Legend
    iou: dict[str, float]
    """By class, from cross-validation. Empty if the images are all one group."""

    @property
    def miou(self) -> float | None:
        return sum(self.iou.values()) / len(self.iou) if self.iou else None


def learn_masks(settings: Settings, source: Source) -> Learned:
    console.say("labelled", str(source))
    survey = Survey.of(source.records())
    if not survey.contents:
        raise UserError(
            f"{source.name} has no masks. Put them in masks/ beside images/ under the same names, or a_mask.png "
            "beside a.png, and name the folder that holds both. A table may have a mask column."
        )
    legend = Legend.of(list(survey.contents.values()))
    check_classes(legend, source.name)
    tiling = survey.tiling(legend)
    allowances = survey.allowances(legend, tiling)
    _say_classes(survey, legend, len(allowances))
    tiler = Tiler(dense_model(settings, source), tiling, settings.size)
    with skipping(settings) as skipped:
        tiles = tiler.with_masks(source.records(), legend, allowances, skipped, augment=True)
    wholes = tiler.model.frame((record for record in source.records() if record.key in tiles), Skipped())
    images = [whole._replace(record=whole.record.without_content(), pixels=torch.empty(0)) for whole in wholes]
    by_image = [tiles[image.record.key] for image in images]
    vectors = [torch.stack([tile.patches.float().mean((0, 1)) for tile in own]).mean(0) for own in by_image]
    found = groups(table_of(images, vectors), device=tiler.model.device)
    fitted = fit_segmenter(by_image, found, len(legend.values), tiler.model.device)
    scores = [] if fitted.confusion is None else ious(fitted.confusion).tolist()
    iou = {name: score for name, score in zip(legend.names, scores, strict=False) if score == score}
    learned = Learned(fitted.segmenter, tiler, legend, iou)
    _say_iou(learned, len(images), len(set(found)))
    classes = [set(legend.classes_in(survey.contents[image.record.key]).values()) for image in images]
    homes = [{group for group, own in zip(found, classes, strict=True) if index in own} for index in range(len(scores))]
    if lone := [name for name, own in zip(legend.names, homes, strict=False) if len(own) == 1]:
        console.say("note", f"only one group shows {_listed(lone)}, which so counts as never found. Draw more masks")
    return learned


def _say_classes(survey: Survey, legend: Legend, used: int) -> None:
    masks = survey.contents.values()
    ignored = sum(x.areas[value] for x in masks for value, index in legend.classes_in(x).items() if index == IGNORE)
    text = f"{len(legend.values)} classes ({_listed(list(legend.names))})"
    if ignored:
        share = ignored / sum(mask.areas.total() for mask in masks)
        text += f"; {share:.1%} of the pixels are ignored, as 255 is among several classes"
    console.say("masks", text + (f"; {used:,} of the {len(masks):,} are learned from" if used < len(masks) else ""))


def _say_iou(learned: Learned, images: int, groups: int) -> None:
    if learned.miou is None:
        console.say("mIoU", "unknown: that takes masks of two images that are not near-duplicates or of one group")
        return
    console.say("mIoU", f"expect {learned.miou:.1%}, by cross-validation on {images:,} masks in {groups:,} groups")
    console.say("IoU", ", ".join(f"{name}: {score:.0%}" for name, score in learned.iou.items()))


def _listed(names: list[str]) -> str:
    return ", ".join(names[:MOST_NAMED]) + (", ..." if len(names) > MOST_NAMED else "")
