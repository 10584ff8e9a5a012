"""Fit a detector on good images, and say how far to trust its threshold. `anomalies` and `export` share this."""

import math
import os
import re
from dataclasses import dataclass
from itertools import islice
from random import Random
from statistics import median_low
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ssltk import console
from ssltk.commands.dense.model import dense_model, skipping
from ssltk.commands.settings import Settings
from ssltk.data import decoder
from ssltk.data.records import Record
from ssltk.data.sources import Source
from ssltk.errors import UserError
from ssltk.inference.framing import Framed
from ssltk.inference.groups import groups
from ssltk.inference.patch_reader import PatchReader, side_for, table_of
from ssltk.tasks.anomalies import DEPTHS, SIDE, Detector, fit_detector

MOST_BYTES, SIZES_ASKED = 1 << 30, 200
"""Of the good images' patches, which are held until the threshold is set."""
_GOOD = re.compile(r"(\d+ ?)?(good|ok|okay|normal|nominal|pass(ed)?|healthy|(defect ?)?free|no(n|t)? ?defect(s|ive)?)")


@dataclass(frozen=True)
class Learned:
    detector: Detector
    reader: PatchReader
    held_out: dict[bytes, tuple[Tensor, Tensor]]
    """By the digest of its pixels, each good image's score and heat map without its own group."""
    names: frozenset[str]
    """The labels that good images have."""
    false_alarms: float
    """The share to expect, which is above the one asked for if the good images are too few."""


def is_good(label: str) -> bool:
    return bool(_GOOD.fullmatch(re.sub(r"[\W_]+", " ", label.lower()).strip()))


def mvtec_split(spec: Any, split: str) -> Any:
    """A folder in MVTec's layout stands for "train" as the good images, and for "test" as the ones to check."""
    is_folder = isinstance(spec, str | os.PathLike) and all(os.path.isdir(f"{spec}/{x}") for x in ("train", "test"))
    return f"{spec}#{split}" if is_folder else spec


def check_share(false_alarms: float) -> None:
    if not 0 < false_alarms < 1:
        raise UserError(f"false alarms of {false_alarms} are no share. Give one between 0 and 1, such as 0.05.")


def learn_normal(settings: Settings, source: Source, false_alarms: float) -> Learned:
    console.say("normal", str(source).replace(", no labels", "", 1))
    names = _good_labels(source)

    def is_wanted(record: Record) -> bool:
        return not names or record.label in names

    wanted = islice(filter(is_wanted, source.records()), SIZES_ASKED)
    sizes = [size for record in wanted if (size := decoder.size_of(record.content))] or [(SIDE, SIDE)]
    size = median_low(width for width, _ in sizes), median_low(height for _, height in sizes)
    reader = PatchReader(dense_model(settings, source), size, settings.size or side_for(size, SIDE), DEPTHS)
    count = sum(source.count().classes[name] for name in names) or source.count_images()
    most = max(MOST_BYTES // (2 * math.prod(reader.grid) * sum(reader.widths)), 2)
    chosen = set(Random(0).sample(range(count), min(most, count)))
    records = (record for row, record in enumerate(filter(is_wanted, source.records())) if row in chosen)
    images: list[Framed] = []
    patches: list[Tensor] = []
    with skipping(settings) as skipped, console.progress("patches", len(chosen)) as advance:
        for image, found in reader.read(reader.model.frame(records, skipped)):
            images.append(image._replace(record=image.record.without_content(), pixels=torch.empty(0)))
            patches.append(found.half().cpu())
            advance(1)
    device = reader.model.device
    table = table_of(images, [own.float().mean((0, 1)) for own in patches])
    found_groups = groups(table, labels=np.zeros(len(images), np.int64), device=device)
    distinct = len(set(found_groups))
    if distinct < 2:
        raise UserError(
            f"{source.name} has too few good images: a threshold takes two that are not copies or of one group, and "
            f"{false_alarms:.1%} of false alarms take {_enough(false_alarms):,}."
        )
    fitted = fit_detector(patches, found_groups, reader.widths, false_alarms, device)
    expected = _say_threshold(fitted.detector.threshold, false_alarms, len(images), distinct)
    held_out = dict(zip((image.digest for image in images), zip(fitted.scores, fitted.maps, strict=True), strict=True))
    return Learned(fitted.detector, reader, held_out, frozenset(names or source.classes), expected)


def _good_labels(source: Source) -> list[str]:
    """Of a source that also has faulty images. Where no label says "good", all the images are."""
    names = [name for name in source.classes if is_good(name)]
    if names and len(names) < len(source.classes):
        console.say("note", f"only the images labelled {', '.join(names)} are taken as good")
        return names
    if len(source.classes) > 1 and not names:
        console.say("note", f"all {len(source.classes):,} classes of {source.name} are taken as good")
    return []


def _enough(false_alarms: float) -> int:
    return math.ceil(1 / false_alarms - 1 - 1e-9)


def _say_threshold(threshold: float, asked: float, images: int, groups: int) -> float:
    expected = max(asked, 1 / (groups + 1))
    basis = f"{images:,} held-out good images in {groups:,} groups"
    console.say("threshold", f"{threshold:.2f}, from {basis}: expect {expected:.1%} of good images to be flagged")
    if groups < _enough(asked):
        needed = f"{asked:.1%} of false alarms, which takes {_enough(asked):,} that are not near-duplicates"
        console.say("note", f"there are too few good images for {needed}")
    return expected
