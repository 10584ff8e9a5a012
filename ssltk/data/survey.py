"""Judge a set by a sample from all over it: its bands, their ranges, and the size of its images."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

import numpy as np

from ssltk import console
from ssltk.data import decoder
from ssltk.data.raster import Header, Raster, Unreadable
from ssltk.data.records import Record
from ssltk.data.sources import Source
from ssltk.errors import UserError

SAMPLE, PARTS = 256, 8
GLANCE, SEARCH = (1024, 32 << 20), (200_000, 2 << 30)
"""The most images and bytes to read from parts that can be read only in their stored order."""
MOST_VALUES, MOST_DECODED = 16_000_000, 1 << 30
STRAYS = 0.1
"""A set with a smaller share of deep images than this is a set of ordinary pictures."""
Seen = list[tuple[Record, Header]]


def spread(source: Source, budget: tuple[int, int] = GLANCE) -> Seen:
    """About SAMPLE readable images, from parts all over the set. They are the same at each call."""
    parts = source.parts
    count = min(len(parts), PARTS)
    chosen = np.linspace(0, len(parts) - 1, count).round().astype(int).tolist()
    records = [
        x for at in chosen for x in _sample_part(source, at, SAMPLE // count, budget[0] // count, budget[1] // count)
    ]
    return with_headers(records or source.first)


def _sample_part(source: Source, at: int, count: int, most_images: int, most_bytes: int) -> list[Record]:
    kept: list[Record] = []
    part, rng, size = source.parts[at], random.Random(0), 0
    limit = count if part.shuffled or part.random_access else most_images
    with suppress(UserError):  # A damaged part is reported by whoever needs it.
        for index, record in enumerate(islice(source.read_part(at, 0), limit)):
            slot = index if index < count else rng.randrange(index + 1)
            if slot < count:
                kept[slot : slot + 1] = [record]
            size += decoder.bytes_in_memory(record.content)
            if size > most_bytes:
                break
    return kept


def with_headers(records: Sequence[Record], pages: bool = False) -> Seen:
    return [(record, header) for record in records if (header := decoder.header_of(record.content, pages))]


def with_pages(seen: Seen, channels: tuple[int, ...] | None) -> tuple[Seen, bool]:
    """Pages are bands where the files say so, where they say nothing and agree in number, or as `channels` asks."""
    stacks = [header for _, header in seen if header.pages > 1]
    wanted = [x for x in stacks if x.pages_are_bands or (channels and max(channels) >= x.bands)]
    unnamed = Counter(x.pages for x in stacks if x.pages_may_be_bands and not channels)
    pages = 2 * len(wanted) > len(seen) or max(unnamed.values(), default=0) > (1 - STRAYS) * len(seen)
    if pages:
        seen = with_headers([record for record, _ in seen], pages=True)
    if unread := [header.pages for _, header in seen if header.pages > 1]:
        found = f"{len(unread)} of {len(seen)} sampled images have up to {max(unread):,} pages or planes"
        hint = "" if pages else ". If the pages are bands, list them, as in data.channels=[0,1,2,3]"
        console.say("note", f"{found}, and only the first of each is read{hint}")
    return seen, pages


def alpha_is_band(seen: Seen, channels: tuple[int, ...] | None) -> bool:
    """GDAL and tifffile call any fourth band alpha. Where true transparency is not clear, it is mostly opaque."""
    tagged = [(record, header) for record, header in seen if header.alpha]
    if 2 * len(tagged) <= len(seen):
        return False
    last = tagged[0][1].bands - 1
    if channels and max(channels) == last:
        return True
    records = [record for record, _ in tagged[:16]]
    opaque = [_opaque_share(x.values[..., -1]) for x in _rasters(records, 64**2) if x.alpha]
    if not opaque or np.mean(opaque) >= 0.5:
        return False
    if channels:
        return True  # It is a band, and is left out.
    every = ",".join(map(str, range(last + 1)))
    if not decoder.alpha_may_be_band(records[0].content):
        console.say("note", f"alpha is read as transparency. If it is a band, set data.channels=[{every}]")
        return False
    console.say("note", "the band that the files call alpha is seldom opaque, so it is read as a channel")
    return True


def _opaque_share(alpha: np.ndarray) -> float:
    """Of the values that are not clear."""
    opaque = 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max
    return float(np.mean(alpha[alpha != 0] == opaque)) if alpha.any() else 0.0


def usual_kind(kinds: list[tuple[int, str]]) -> tuple[int, str]:
    """The number of bands and the type that the set is read as. Grey and colour images may be mixed."""
    counts = Counter(3 if bands == 1 else bands for bands, _ in kinds)
    usual = counts.most_common(1)[0][0]
    if len(counts) > 1:
        found = ", ".join(f"{count} with {'1 or 3' if bands == 3 else bands}" for bands, count in counts.most_common())
        console.say("note", f"the sampled images differ in their bands ({found}). Only the first kind can be used")
    kinds = [kind for kind in kinds if (3 if kind[0] == 1 else kind[0]) == usual]
    deep = [kind for kind in kinds if kind[1] != "uint8"]
    if len(deep) < STRAYS * len(kinds):
        if deep and usual == 3:
            console.say(
                "note", f"{len(deep)} of {len(kinds)} sampled images have over 8 bits. Each is scaled by itself"
            )
        return usual, "uint8"
    types = [dtype for dtype, _ in Counter(dtype for _, dtype in deep).most_common()]
    if len(types) > 1:
        console.say("note", f"images of {' and '.join(types)} share one range, so their units must be the same")
    return max(bands for bands, _ in deep), types[0]


def measurements(records: Sequence[Record], channels: Sequence[int], pages: bool, alpha: bool) -> list[np.ndarray]:
    """For each channel, values from all of the images, without nodata and without what is transparent."""
    found: list[list[np.ndarray]] = [[np.empty(0)] for _ in channels]
    pixels = min(MOST_VALUES // (len(records) * len(channels)), 128**2)
    for raster in _rasters(records, max(pixels, 1), pages):
        missing = raster.missing()
        valid = np.ones(raster.values.shape, bool) if missing is None else ~missing
        transparency = raster.alpha and not alpha
        if transparency:
            valid &= raster.opacity() > 0
        for values, channel in zip(found, channels, strict=True):
            band = min(channel, raster.values.shape[2] - transparency - 1)  # A grey image in a colour set.
            values.append(raster.values[..., band][valid[..., band]])
    return [np.concatenate(values) for values in found]


def _rasters(records: Sequence[Record], pixels: int, pages: bool = False) -> Iterator[Raster]:
    """Thinned to about `pixels` each. Of huge images, only a few are read."""
    decoded = 0
    for index, record in enumerate(random.Random(0).sample(records, len(records))):
        if decoded > MOST_DECODED and index >= 8:
            return
        with suppress(Unreadable):
            image = decoder.read(record.content, 1, pages, alpha=True)
            if isinstance(image, Raster):
                decoded += image.values.nbytes
                yield image.thinned(pixels * image.values.shape[2])
