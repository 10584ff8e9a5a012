"""Decide how a run's data reaches it: the canvas, cached or streamed, the batch size and the number of steps."""

import math
from collections.abc import Iterable

import torch

from ssltk import console
from ssltk.data import decoder, survey
from ssltk.data.bands import RGB, Bands
from ssltk.data.cached import CachedFeed
from ssltk.data.canvas import canvas_bytes
from ssltk.data.preloader import LargerThanCanvas, OverBudget
from ssltk.data.records import Record
from ssltk.data.sources import Source
from ssltk.data.streamed import StreamedFeed
from ssltk.data.unreadable import Skipped
from ssltk.errors import OptionError, UserError, under
from ssltk.hardware import distributed
from ssltk.hardware.cores import cores_per_process
from ssltk.recipe import settings

Feed = CachedFeed | StreamedFeed
DEFAULT_EPOCHS = 100


def choose_canvas(source: Source, data: settings.Data, largest_view: int) -> int:
    """Half as large again as the views, so that small crops keep their detail, but no larger than the images.

    This goes by a sample. `open_feed` raises it if the set turns out to have larger images.
    """
    if data.canvas:
        return data.canvas
    canvas = _canvas_for(source.first, largest_view)
    if canvas < _largest_canvas(largest_view):
        canvas = _canvas_for([*source.first, *(record for record, _ in survey.spread(source))], largest_view)
    return canvas


def open_feed(
    source: Source,
    data: settings.Data,
    train: settings.Train,
    canvas: int,
    device: torch.device,
    skipped: Skipped,
    bands: Bands = RGB,
    *,
    largest_view: int | None = None,
    saved: str | None = None,
) -> Feed:
    """Given `largest_view`, the feed's canvas may be larger than `canvas`. `saved` is a checkpoint's fingerprint."""
    balanced = _can_balance(source, data)
    view = None if data.canvas else largest_view
    with under("data.train"):
        feed: Feed | None = None
        while feed is None and _should_cache(source, data, canvas_bytes(canvas, bands), saved):
            budget = data.cache_gb * 1e9 if data.cache == "auto" and not saved else None
            must_fit = view is not None and canvas < _largest_canvas(view)
            try:
                feed = CachedFeed(
                    source, canvas, balanced, train.seed, skipped, bands, budget=budget, must_fit=must_fit
                )
            except LargerThanCanvas:
                assert view
                canvas, view = _canvas_for(source.records(), view), None
            except OverBudget:
                console.say("note", f"data.train does not fit data.cache_gb = {data.cache_gb:g}, so it is streamed")
                break
            except MemoryError:
                raise UserError("it does not fit in memory. Set data.cache=false to stream it.") from None
        if feed is None:
            if view and canvas < view:  # The views would be enlarged, so a longer look is worth its time.
                sample = [record for record, _ in survey.spread(source, survey.SEARCH)]
                canvas = max(canvas, _canvas_for(sample, view))
            if not train.steps:
                source.count_images()
            workers = _workers(device) if data.workers is None else data.workers
            if not all(part.suits_workers for part in source.parts):
                workers = 0
            feed = StreamedFeed(source, canvas, balanced, train.seed, skipped, workers, data.shuffle, bands)
    feed.keep_on(device)
    return feed


def _largest_canvas(view: int) -> int:
    return round(1.5 * view)


def _canvas_for(records: Iterable[Record], view: int) -> int:
    longest = 0
    for record in records:
        longest = max(longest, *(decoder.size_of(record.content) or (0, 0)))
        if longest >= _largest_canvas(view):
            return _largest_canvas(view)
    return longest or view


def _can_balance(source: Source, data: settings.Data) -> bool:
    if not data.balance_domains:
        return False
    if not source.domains:
        console.say("note", "data.train has no domains, so there is nothing for data.balance_domains to balance")
        return False
    counts = source.count()
    if without := counts.images - counts.domains.total():
        problem = f"{without:,} images have no domain and would never be drawn. Give them one, or do not balance."
        raise OptionError("data.balance_domains", problem)
    return True


def _should_cache(source: Source, data: settings.Data, image_bytes: int, saved: str | None) -> bool:
    if data.cache != "auto":
        return data.cache
    if saved:  # The two kinds of feed draw in different orders.
        return saved.startswith("cached:")
    return source.estimated_count() * image_bytes <= data.cache_gb * 1e9


def _workers(device: torch.device) -> int:
    cores = cores_per_process()
    return cores // 4 if device.type == "cpu" else min(max(cores - 1, 1), 16)


def choose_batch_size(feed: Feed, asked: int) -> int:
    """The largest size, up to the one asked for, that the set fills and that domains and processes share equally."""
    domains, processes = len(feed.groups), distributed.processes()
    unit, smallest = math.lcm(domains, processes), 2 * max(domains, processes)
    count = feed.count or asked
    if count < 2 * processes:
        raise OptionError("data.train", f"training needs at least two images a process, and there are {count}.")
    if asked // unit * unit < smallest:
        each = f"each of {domains} domains" if domains > processes else f"each of {processes} processes"
        least = math.ceil(smallest / unit) * unit
        raise OptionError("train.batch_size", f"{asked} cannot hold two images for {each}. Use at least {least}.")
    size = max(min(asked, count) // unit, math.ceil(smallest / unit)) * unit
    if size != asked:
        reason = f"there are only {count} images" if count < asked else "domains and processes get equal shares"
        console.say("note", f"the batch size is {size}, not {asked}: {reason}")
    return size


def choose_steps(feed: Feed, train: settings.Train, batch_size: int) -> int:
    return train.steps or math.ceil((train.epochs or DEFAULT_EPOCHS) * (feed.count or 0) / batch_size)
