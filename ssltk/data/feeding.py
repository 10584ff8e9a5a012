"""Decide how a run's data reaches it: the canvas, cached or streamed, the batch size and the number of steps."""

import math

import torch

from ssltk import console, distributed, hardware
from ssltk.data.bands import RGB, Bands
from ssltk.data.cached import CachedFeed
from ssltk.data.canvas import canvas_bytes
from ssltk.data.skipping import Skipped
from ssltk.data.sources import Source
from ssltk.data.streamed import StreamedFeed
from ssltk.errors import OptionError, under
from ssltk.recipe import settings

Feed = CachedFeed | StreamedFeed
DEFAULT_EPOCHS = 100


def choose_canvas(source: Source, data: settings.Data, largest_view: int) -> int:
    """Half as large again as the views, so that small crops keep their detail, but no larger than the images."""
    return data.canvas or min(source.longest_side() or largest_view, round(1.5 * largest_view))


def open_feed(
    source: Source,
    data: settings.Data,
    train: settings.Train,
    canvas: int,
    device: torch.device,
    skipped: Skipped,
    bands: Bands = RGB,
) -> Feed:
    balanced = data.balance_domains and bool(source.domains)
    if data.balance_domains and not balanced:
        console.say("note", "data.train has no domains, so there is nothing for data.balance_domains to balance")
    if balanced and (homeless := source.census.count - source.census.domains.total()):
        problem = f"{homeless:,} images have no domain and would never be drawn. Give them one, or do not balance."
        raise OptionError("data.balance_domains", problem)
    with under("data.train"):
        fits = data.cache == "auto" and source.estimated_count() * canvas_bytes(canvas, bands) <= data.cache_gb * 1e9
        if fits or data.cache is True:
            feed: Feed = CachedFeed(source, canvas, balanced, train.seed, skipped, bands)
        else:
            if not train.steps:
                source.census  # noqa: B018 - epochs need the count
            workers = _workers(device) if data.workers is None else data.workers
            feed = StreamedFeed(source, canvas, balanced, train.seed, skipped, workers, data.shuffle, bands)
    feed.keep_on(device)
    return feed


def _workers(device: torch.device) -> int:
    cores = hardware.cores_per_process()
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
