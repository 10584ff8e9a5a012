"""The feeds alone: one streaming worker on large images, and the decoding and batches of a cached set."""

import argparse
import io
import resource
import tarfile
import tempfile
import time
from contextlib import closing
from itertools import cycle, islice
from pathlib import Path

from measuring import table, use_cores
from ssltk.data.cached import CachedFeed
from ssltk.data.sources import open_source
from ssltk.data.streamed import StreamedFeed
from ssltk.data.unreadable import Skipped


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="a folder of JPEGs, which are repeated to fill a shard")
    parser.add_argument("--canvas", type=int, default=336, help="that of a 224 px run")
    parser.add_argument("--batches", type=int, default=40)
    parser.add_argument("--cached", help="a source of 32 px images")
    arguments = parser.parse_args()
    use_cores()
    rows = streaming(arguments.photos, arguments.canvas, arguments.batches) if arguments.photos else []
    print(table(["", "measured"], rows + (caching(arguments.cached) if arguments.cached else [])))


def streaming(photos: Path, canvas: int, batches: int, batch_size: int = 128) -> list[list[str]]:
    contents = [file.read_bytes() for file in sorted(photos.glob("*.jpg"))]
    with tempfile.TemporaryDirectory() as folder:
        with tarfile.open(Path(folder, "0.tar"), "w") as archive:
            for index, content in enumerate(islice(cycle(contents), 1024)):
                header = tarfile.TarInfo(f"{index}.jpg")
                header.size = len(content)
                archive.addfile(header, io.BytesIO(content))
        feed = StreamedFeed(open_source(folder), canvas, False, 0, Skipped(), workers=1, shuffle=256)
        before = _children_seconds()
        with closing(feed.batches(batch_size, 0)) as stream:
            next(stream)
            started = time.perf_counter()
            for _ in range(batches):
                next(stream)
            seconds = time.perf_counter() - started
    decoded = (batches + 2) * batch_size  # With the first, and the one that was under way at the end.
    return [
        ["one worker, images a second", f"{batches * batch_size / seconds:,.0f}"],
        ["its processor time, ms an image", f"{1e3 * (_children_seconds() - before) / decoded:.3f}"],
    ]


def caching(images: str) -> list[list[str]]:
    started, own, before = time.perf_counter(), time.process_time(), _children_seconds()
    feed = CachedFeed(open_source(images), 32, False, 0, Skipped())
    seconds, own = time.perf_counter() - started, time.process_time() - own
    batches, started = feed.batches(512, 0), time.perf_counter()
    for _ in range(1000):
        next(batches)
    return [
        [f"decoding {feed.count:,} images, s", f"{seconds:.2f}"],
        ["its processor time, own + workers', s", f"{own:.2f} + {_children_seconds() - before:.2f}"],
        ["a batch of 512 from the host's memory, ms", f"{time.perf_counter() - started:.3f}"],
    ]


def _children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    main()
