import json
import tempfile
from collections import Counter
from itertools import islice, takewhile
from pathlib import Path

import pytest
import torch
from collection import numbers_in, write_numbered_shards
from hypothesis import given
from hypothesis import strategies as st

from ssltk import UserError
from ssltk.data.cached import CachedFeed
from ssltk.data.feeding import open_feed
from ssltk.data.skipping import Skipped
from ssltk.data.sources import open_source
from ssltk.data.streamed import Reader, StreamedFeed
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
