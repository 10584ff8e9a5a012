"""`ssltk anomalies`: a score, a flag and a heat map for every image, from good images alone."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ssltk import console
from ssltk.commands.dense.model import skipping
from ssltk.commands.dense.normal import Learned, check_share, is_good, learn_normal, mvtec_split
from ssltk.commands.outputs import Output
from ssltk.commands.settings import Settings, same_place
from ssltk.commands.spreadsheets import write_table
from ssltk.data.masks import read_mask
from ssltk.data.records import Record
from ssltk.data.sources import Source
from ssltk.data.units import check_units
from ssltk.errors import UserError
from ssltk.hardware.cores import using_cores
from ssltk.hardware.precision import without_tf32
from ssltk.inference.card import ModelName
from ssltk.recipe.reader import Overrides
from ssltk.report.overlays import SHOWN, heat_page
from ssltk.tasks.anomalies import auroc

PIXELS_TO_RANK = 1 << 22


@dataclass(frozen=True)
class Anomalies:
    keys: np.ndarray = field(repr=False)
    """[images], as `embed` gives them."""
    scores: np.ndarray = field(repr=False)
    """[images]: by how many deviations its oddest patches are farther from the good ones than is usual."""
    flagged: np.ndarray = field(repr=False)
    """[images], bool: whether the score is over the threshold."""
    maps: np.ndarray = field(repr=False)
    """[images, rows, columns]: a heat map, to be stretched over the whole image."""
    threshold: float
    false_alarms: float
    """The share of good images to expect flagged."""
    auroc: float | None
    """From 0 to 1, if the source has good and faulty images by its labels."""
    pixel_auroc: float | None
    """If the faulty ones have masks."""


def anomalies(
    model: ModelName,
    normal: Any,
    source: Any,
    out: str | os.PathLike[str] | None = None,
    *,
    false_alarms: float = 0.05,
    overrides: Overrides = (),
) -> Anomalies:
    """Learn what is usual from the good images of `normal`, and score every image of `source`.

    `false_alarms` is the share of good images to flag. `out` names a CSV file, and a page of heat maps goes beside it.
    """
    check_share(false_alarms)
    outputs = None if out is None else _outputs(Path(out), (normal, source))
    settings = Settings(model, overrides, precision="fp32")  # bf16 moves a score by several per cent.
    good = settings.open(mvtec_split(normal, "train"), labelled=True)
    images = _open_with_labels(settings, mvtec_split(source, "test"))
    records, scores, maps, learned_from = [], [], [], []
    with using_cores(settings.train.threads):
        learned = learn_normal(settings, good, false_alarms)
        console.say("source", str(images))
        reader = learned.reader
        check_units(reader.model.bands, images)
        with skipping(settings) as skipped, console.progress("scores", images.length) as advance:
            for image, patches in reader.read(reader.model.frame(images.records(), skipped)):
                with torch.no_grad(), without_tf32():
                    score, heat = learned.held_out.get(image.digest) or (x[0] for x in learned.detector(patches[None]))
                records.append(image.record.without_content())
                scores.append(float(score))
                maps.append(heat.cpu().numpy())
                learned_from.append(image.digest in learned.held_out)
                advance(1)
    values, heats, threshold = np.array(scores, np.float32), np.stack(maps), learned.detector.threshold
    console.say("flagged", f"{int((values > threshold).sum()):,} of {len(values):,} images")
    areas = _say_auroc(learned, records, values, heats, ~np.array(learned_from))
    keys = np.array([record.key for record in records])
    found = Anomalies(keys, values, values > threshold, heats, threshold, learned.false_alarms, *areas)
    if outputs:
        _write(outputs, found, records, images, learned)
    return found


def _outputs(out: Path, inputs: tuple[Any, Any]) -> tuple[Output, Output]:
    if any(same_place(out, place) for place in inputs):
        raise UserError(f"{out} is read by this command, and would be overwritten. Name another output.")
    table = Output.checked(out, ".csv", "anomalies")
    return table, Output.checked(out.with_suffix(".html"), ".html", "anomalies")


def _open_with_labels(settings: Settings, spec: Any) -> Source:
    """Labels serve only the AUROC, so folders that are unclear as labels stop nothing."""
    try:
        return settings.open(spec, labelled=True)
    except UserError:
        return settings.open(spec)


def _say_auroc(
    learned: Learned, records: list[Record], scores: np.ndarray, maps: np.ndarray, new: np.ndarray
) -> tuple[float | None, float | None]:
    rows = [row for row, record in enumerate(records) if new[row] and record.label is not None]
    labels = [str(records[row].label) for row in rows]
    faulty = np.array([not (is_good(label) or label in learned.names) for label in labels], bool)
    if faulty.all() or not faulty.any():
        if len(set(labels)) > 1 and faulty.any():
            console.say("note", "no class of the source is named good, ok or normal, so there is no AUROC")
        return None, None
    by_image, flagged = auroc(scores[rows], faulty), scores[rows] > learned.detector.threshold
    by_pixel = _pixel_auroc([records[row] for row in rows], maps[rows], faulty)
    console.say("AUROC", f"{by_image:.1%} by image" + ("" if by_pixel is None else f", {by_pixel:.1%} by pixel"))
    shares = f"{flagged[faulty].mean():.1%} of {faulty.sum():,} faulty, {flagged[~faulty].mean():.1%} of"
    console.say("flagged", f"{shares} {(~faulty).sum():,} good")
    return by_image, by_pixel


def _pixel_auroc(records: list[Record], maps: np.ndarray, faulty: np.ndarray) -> float | None:
    """On a grid of as many points in each image. A mask's lowest value is no fault."""
    if any(record.mask is None for record, bad in zip(records, faulty, strict=True) if bad):
        return None
    side = min(max(int((PIXELS_TO_RANK / len(records)) ** 0.5), 8), 256)
    truths = np.zeros((len(records), side, side), bool)
    for row in faulty.nonzero()[0]:
        try:
            values = read_mask(records[row]).values
        except UserError as error:
            console.say("note", f"there is no AUROC by pixel: {error}")
            return None
        ys, xs = (((np.arange(side) + 0.5) * length / side).astype(int) for length in values.shape)
        truths[row] = values[ys][:, xs] > (values.min() if values.min() < values.max() else 0)
    heats = F.interpolate(torch.from_numpy(maps)[:, None], side, mode="bilinear").numpy()
    return auroc(heats.ravel(), truths.ravel()) if truths.any() else None


def _write(
    outputs: tuple[Output, Output], found: Anomalies, records: list[Record], source: Source, by: Learned
) -> None:
    table, page = outputs
    packed = any(record.path for record in records)
    cells = zip(records, found.scores.tolist(), found.flagged.tolist(), strict=True)
    rows = ([x.key, score, str(flag).lower(), *[x.path or ""] * packed] for x, score, flag in cells)
    write_table(table, ["key", "score", "flagged"] + ["path"] * packed, rows)
    console.say("wrote", f"{table.path}: a score and a flag for {len(records):,} images")
    oddest = {records[row].key: row for row in np.argsort(-found.scores, kind="stable")[:SHOWN]}
    shown = [(x, found.scores[oddest[x.key]], found.maps[oddest[x.key]]) for x in source.records() if x.key in oddest]
    usual = float(np.median([heat.max() for _, heat in by.held_out.values()]))
    facts = vars(found) | {"flagged": int(found.flagged.sum()), "images": len(records)}
    page.write_text(heat_page(source.name, shown, by.reader.model.bands, usual, facts))
    console.say("wrote", f"{page.path}: heat maps, the oddest first")
