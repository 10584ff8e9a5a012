import json
import multiprocessing
import os
import tempfile
import threading
import time
import warnings
from collections import Counter
from contextlib import suppress
from functools import partial
from itertools import islice, takewhile
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from collection import encoded, numbered, numbers_in, photo, write_numbered_shards, write_tar
from hypothesis import given
from hypothesis import strategies as st

from ssltk import UserError
from ssltk.data import preloader, survey, workers
from ssltk.data.bands import choose_bands
from ssltk.data.cached import CachedFeed
from ssltk.data.feeds import choose_canvas, open_feed
from ssltk.data.sources import open_source
from ssltk.data.streamed import Reader, StreamedFeed
from ssltk.data.unreadable import Skipped
from ssltk.recipe import settings

CPU = torch.device("cpu")


def feed_of(kind, spec, balanced=False):
    source = open_source(spec)
    if kind == "cached":
        return CachedFeed(source, 4, balanced, 0, Skipped())
    return StreamedFeed(source, 4, balanced, 0, Skipped(), workers=2 * (kind == "workers"), shuffle=10)


def draw(feed, batches, size, step=0, position=None):
    return [numbers_in(batch) for batch in islice(feed.batches(size, step, position), batches)]


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.integers(1, 7))
def test_any_shards_serve_any_readers_each_sample_once_a_pass(sizes, readers):
    with tempfile.TemporaryDirectory() as folder:
        parts, seen = open_source(write_numbered_shards(folder, sizes)).parts, Counter()
        for reader in (Reader(parts, None, index, readers, 0, 4) for index in range(readers)):
            for record in takewhile(lambda _, reader=reader: reader.place[0] < 2, reader):
                seen[reader.place[0], int(record.key)] += 1
    assert seen == {(number, key): 1 for number in range(2) for key in range(sum(sizes))}


@pytest.mark.parametrize("kind", ["cached", "streamed", "workers"])
def test_each_pass_holds_each_image_once_in_a_new_order(kind):
    drawn = [number for batch in draw(feed_of(kind, write_numbered_shards("s", [48])), 12, 8) for number in batch]
    assert sorted(drawn[:48]) == sorted(drawn[48:]) == list(range(48))
    assert drawn[:48] != drawn[48:]


@pytest.mark.parametrize("kind", ["cached", "streamed", "workers"])
@pytest.mark.parametrize("mixed", [True, False])
def test_domains_share_each_batch_and_the_small_one_repeats(kind, mixed):
    write_numbered_shards("s", [8, 40], lambda number: "small" if number < 8 else "large")
    batches = draw(feed_of(kind, "s" if mixed else {"small": "s/0.tar", "large": "s/1.tar"}, balanced=True), 10, 8)
    assert [sum(number < 8 for number in batch) for batch in batches] == [4] * 10
    assert Counter(number for batch in batches for number in batch) == {n: 5 if n < 8 else 1 for n in range(48)}


@pytest.mark.parametrize("kind", ["cached", "streamed", "workers"])
def test_a_feed_resumes_where_it_was(kind):
    write_numbered_shards("s", [13, 17, 11])
    broken = feed_of(kind, "s")
    first = draw(broken, 7, 4)
    position = json.loads(json.dumps([broken.position()]))
    assert first + draw(feed_of(kind, "s"), 9, 4, 7, position) == draw(feed_of(kind, "s"), 16, 4)


def test_a_stream_with_a_number_of_steps_does_not_read_every_shard_and_names_a_cut_one_later():
    write_numbered_shards("s", [70, 70])
    Path("s/1.tar").write_bytes(Path("s/1.tar").read_bytes()[:5000])
    feed = open_feed(
        open_source("s"), settings.Data(cache=False, workers=2), settings.Train(steps=5), 4, CPU, Skipped()
    )
    with pytest.raises(UserError, match=r"^s/1\.tar is cut short"):
        draw(feed, 100, 8)


def test_auto_caches_what_fits_the_budget():
    source, train = open_source(write_numbered_shards("s", [100])), settings.Train(steps=5)
    assert isinstance(open_feed(source, settings.Data(cache_gb=1e-6), train, 4, CPU, Skipped()), StreamedFeed)
    assert isinstance(open_feed(source, settings.Data(cache_gb=1e-5), train, 4, CPU, Skipped()), CachedFeed)


def test_a_set_that_turns_out_not_to_fit_is_streamed(monkeypatch):
    source = open_source(write_numbered_shards("s", [100]))
    monkeypatch.setattr(source, "estimated_count", lambda: 10)
    feed = open_feed(source, settings.Data(cache_gb=2e-6), settings.Train(steps=5), 4, CPU, Skipped())
    assert isinstance(feed, StreamedFeed)


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize(("side", "format", "canvas"), [(20, "PNG", 20), (32, "JPEG", 24)])
def test_small_images_first_do_not_shrink_the_canvas(cache, side, format, canvas, monkeypatch):
    monkeypatch.setattr(survey.spread, "__defaults__", ((8, 10**6),))
    contents = [numbered(0)] * 70 + [encoded(photo(side, side), format)] * 3
    source = open_source(write_tar("s.tar", {f"{index}.png": x for index, x in enumerate(contents)}))
    data, train = settings.Data(cache=cache, workers=0), settings.Train(steps=5)
    assert choose_canvas(source, data, 16) == 4
    feed = open_feed(source, data, train, 4, CPU, Skipped(), largest_view=16)
    assert next(feed.batches(2, 0)).pixels.shape == (2, 3, canvas, canvas)


@pytest.mark.skipif(not workers.can_fork(), reason="only forked processes decode a cached set")
@pytest.mark.parametrize("sizes", [[23], [9, 3, 11], "files"])
def test_processes_decode_the_same_cache_as_one_thread(sizes, monkeypatch):
    if sizes == "files":
        Path("s").mkdir()
        for number in range(23):
            Path(f"s/{number:02}.png").write_bytes(numbered(number))
        Path("s/broken.png").write_bytes(b"?")
    else:
        write_numbered_shards("s", sizes, lambda number: "ab"[number % 2])
    alone = feed_of("cached", "s")
    monkeypatch.setattr(preloader, "WORTH_PROCESSES", 0)
    monkeypatch.setattr(preloader, "CHUNK_BYTES", 100)
    monkeypatch.setattr(preloader, "_by_threads", None)
    torch.set_num_threads(2)
    shared = feed_of("cached", "s")
    assert numbers_in(shared.images) == list(range(23))
    assert shared.images.domains.equal(alone.images.domains)
    assert shared.skipped.reasons == alone.skipped.reasons
    assert shared.fingerprint == alone.fingerprint == preloader.content_fingerprint(open_source("s"))


def test_a_cached_batch_names_its_rows_whether_or_not_workers_gather_it():
    feed = feed_of("cached", write_numbered_shards("s", [20]))
    plain = list(islice(feed.batches(8, 3), 4))
    assert all(batch.indices.tolist() == numbers_in(batch) for batch in plain)
    feed.pinned = True
    with warnings.catch_warnings(action="ignore"):  # That there is no GPU to pin for.
        assert draw(feed, 4, 8, step=3) == [numbers_in(batch) for batch in plain]


def test_a_cached_fingerprint_follows_content_and_not_names():
    contents = [numbered(number) for number in range(4)]
    first = feed_of("cached", write_tar("a.tar", {f"{n}.png": x for n, x in enumerate(contents)}))
    renamed = feed_of("cached", write_tar("b.tar", {f"x{n}.png": x for n, x in enumerate(contents)}))
    changed = feed_of("cached", write_tar("c.tar", {f"{n}.png": numbered(n + 1) for n in range(4)}))
    assert renamed.fingerprint == first.fingerprint != changed.fingerprint


def test_batches_that_are_kept_are_not_overwritten_by_their_worker():
    feed = feed_of("workers", write_numbered_shards("s", [48]))
    kept = list(islice(feed.batches(4, 0), 12))
    assert sorted(number for batch in kept for number in numbers_in(batch)) == list(range(48))


def test_a_spawned_worker_gives_the_same_batches(monkeypatch):
    feed = partial(StreamedFeed, open_source(write_numbered_shards("s", [9, 7])), 4, False, 0, Skipped(), shuffle=10)
    monkeypatch.setattr(workers, "can_fork", lambda: False)
    assert draw(feed(workers=1), 5, 4) == draw(feed(workers=0), 5, 4)


@pytest.mark.parametrize("cache", [True, False])
def test_deep_bands_reach_a_batch_as_floats(cache):
    source, data = (
        open_source(np.arange(40, dtype=np.int16).reshape(8, 1, 1, 5).repeat(6, 1).repeat(6, 2)),
        settings.Data(cache=cache, workers=0, range=(0, 100)),
    )
    feed = open_feed(source, data, settings.Train(steps=1), 4, CPU, Skipped(), choose_bands(source, data))
    pixels = next(feed.batches(8, 0)).pixels
    assert pixels.shape == (8, 5, 4, 4)
    torch.testing.assert_close(pixels[:, :, 0, 0].flatten().sort().values, torch.arange(40) / 100)


class Stalling(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield os.getpid()
        threading.Event().wait(100)


@pytest.mark.parametrize("count", [0, 1])
def test_a_stalled_stream_ends_when_asked_and_its_worker_with_it(count, monkeypatch):
    monkeypatch.setattr(workers, "GRACE_SECONDS", 0.05)
    asked = []
    items = workers.loaded(Stalling(), count, stopping=lambda: bool(asked))
    asked.append(next(items))
    assert list(items) == []
    if count:
        wait_for_end(asked[0])


@pytest.mark.skipif(not workers.can_fork(), reason="it forks")
def test_a_stalled_worker_ends_when_its_parent_is_killed():
    context = multiprocessing.get_context("fork")
    found = context.SimpleQueue()
    parent = context.Process(target=lambda: [found.put(pid) for pid in workers.loaded(Stalling(), 1)])
    parent.start()
    worker = found.get()
    parent.kill()
    wait_for_end(worker)


def wait_for_end(pid):
    with suppress(psutil.NoSuchProcess):
        for _ in range(3000):
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return
            time.sleep(0.02)
        pytest.fail("the worker is still running")
