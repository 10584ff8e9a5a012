"""`ssltk segment`: a mask for every image, from a few that have one."""

import os
import re
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import numpy as np

from ssltk import console
from ssltk.commands.contact_sheet import is_among_images
from ssltk.commands.dense.masked import Learned, learn_masks
from ssltk.commands.dense.model import skipping
from ssltk.commands.outputs import Output
from ssltk.commands.settings import Settings
from ssltk.data import decoder
from ssltk.data.records import Record
from ssltk.data.sources import Source
from ssltk.data.units import check_units
from ssltk.data.unreadable import Skipped
from ssltk.errors import UserError
from ssltk.hardware.cores import using_cores
from ssltk.inference.card import ModelName
from ssltk.recipe.reader import Overrides
from ssltk.report.overlays import LeastSure, masks_page
from ssltk.tasks.segmenter import likeliest


@dataclass(frozen=True)
class Segmentation:
    keys: np.ndarray = field(repr=False)
    """[images], as `embed` gives them."""
    miou: float | None
    """The mean IoU to expect, from 0 to 1, by cross-validation. None where the masks allow no fair test."""
    iou: dict[str, float]
    """Each class's, by its value in the masks."""
    masks: list[np.ndarray] | list[Path] = field(repr=False)
    """For each key its file or, without an output, its mask in the given masks' values."""


def segment(
    model: ModelName,
    labelled: Any,
    source: Any,
    out: str | os.PathLike[str] | None = None,
    *,
    overrides: Overrides = (),
) -> Segmentation:
    """Fit a segmenter on the images of `labelled` that have masks, and give every image of `source` a mask.

    `out` names a folder, which gets KEY.png for each image. A page of overlays goes beside it.
    """
    folder, page = (None, None) if out is None else _outputs(Path(out))
    settings = Settings(model, overrides)
    examples, images = settings.open(labelled, labelled=True), settings.open(source)
    for spec, read in ((labelled, examples), (source, images)):
        if folder and is_among_images(folder.path, spec, read):
            raise UserError(f"the masks in {folder.path} would be read as part of {read.name}. Name a folder outside.")
    keys: list[str] = []
    masks: list[Any] = []
    with using_cores(settings.train.threads):
        learned = learn_masks(settings, examples)
        shown = LeastSure(learned.tiler.model.bands)
        console.say("source", str(images).replace(", no labels", "", 1))
        with skipping(settings) as skipped, folder.writing() if folder else nullcontext() as draft:
            for record, classes in _segmented(learned, images, skipped, shown):
                keys.append(record.key)
                if folder and draft:
                    file = _file_for(record, draft)
                    learned.legend.picture(classes).save(file, "PNG")
                    masks.append(folder.path / file.relative_to(draft))
                else:
                    masks.append(np.asarray(learned.legend.picture(classes)))
    if folder and page:
        console.say("wrote", f"{folder.path}: a mask for each of {len(keys):,} images")
        page.write_text(masks_page(images.name, shown, learned.legend.names, learned.iou, learned.miou))
        console.say("wrote", f"{page.path}: overlays, the least sure first")
    return Segmentation(np.array(keys), learned.miou, learned.iou, masks)


def _outputs(out: Path) -> tuple[Output, Output]:
    if out.name in ("", "..") or out.is_file():
        raise UserError(f"cannot write masks to {out}: name a new folder.")
    return Output.checked(out, None, "segment"), Output.checked(out.with_name(f"{out.name}.html"), ".html", "segment")


def _segmented(learned: Learned, source: Source, skipped: Skipped, shown: LeastSure) -> Iterator[tuple[Record, Any]]:
    """Each image's classes, [height, width]. Only those and the image are ever held whole."""
    tiler, tiled = learned.tiler, 0
    check_units(tiler.model.bands, source)
    cuts = chain.from_iterable(map(tiler.cover, tiler.scenes(source.records(), skipped)))
    with console.progress("masks", source.length) as advance:
        for _, own in groupby(tiler.read(cuts), key=lambda pair: pair[0].record.key):
            sketch, sureness = None, []
            for cut, patches in own:
                if sketch is None:
                    classes, sketch = np.empty(cut.size[::-1], np.uint8), shown.sketch(cut.size)
                (left, top, right, bottom), core = cut.place
                probabilities = learned.segmenter.probabilities(patches, cut.pixels)
                found = likeliest(probabilities, (bottom - top, right - left)).cpu().numpy()
                rows, columns = slice(core[1] - top, core[3] - top), slice(core[0] - left, core[2] - left)
                classes[top:bottom, left:right][rows, columns] = found[rows, columns]
                sureness.append(float(probabilities.amax(0).mean()))
                shown.paste(sketch, cut.size, cut.place.box, cut.pixels)
                advance(0, f"tile {len(sureness):,}" if len(sureness) > 1 else "")
            assert sketch is not None
            shown.offer(cut.record.path or cut.record.key, sum(sureness) / len(sureness), sketch, classes)
            tiled += len(sureness) > 1
            advance(1)
            yield cut.record, classes
    if tiled:
        console.say("tiled", f"{tiled:,} of the images, which were seen at the scale of the labelled ones")


def _file_for(record: Record, folder: Path) -> Path:
    """Inside the folder whatever the key says. Of a.jpg and a.png, the second keeps its suffix: a.png.png."""
    *folders, name = [x for x in re.split(r"[/\\]", record.key.replace("\0", "")) if x.strip(".")] or ["image"]
    parent = folder.joinpath(*(part.removesuffix(":") for part in folders))
    stem, _, suffix = name.rpartition(".")
    has_suffix = stem and (suffix.lower() in decoder.SUFFIXES or isinstance(record.content, Path))
    parent.mkdir(parents=True, exist_ok=True)
    usual = file = parent / f"{stem if has_suffix else name}.png"
    while file.exists():
        name = f"{name}.png"
        file = parent / name
    if file != usual:
        console.say("note", f"another image's mask is {usual.name}, so that of {record.key} is {file.name}")
    return file
