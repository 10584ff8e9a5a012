import gzip
import hashlib
import io
import json
import re
import signal
import socket
import threading
import tomllib
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote

import fsspec
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from collection import ROOT, numbered, write_numbered_shards, write_tar
from PIL import Image

from ssltk import UserError, urls
from ssltk.data import download
from ssltk.data.packer import pack
from ssltk.data.sources import open_source, retries

COMMIT = "a" * 40


class Flaky(BaseHTTPRequestHandler):
    def do_GET(self):
        server, file = self.server, Path(unquote(self.path.partition("?")[0].lstrip("/")))
        server.seen.append((self.path, self.headers["Authorization"]))
        if failure := server.failure(self.path):
            self.send_response(failure)
            self.send_header("Retry-After", server.retry_after)
            return self.end_headers()
        if not file.is_file():
            return self.send_error(404)
        content = file.read_bytes()
        version = f'"{hashlib.md5(content).hexdigest()}"'
        in_part = server.ranges and self.headers["Range"] and self.headers["If-Range"] in (None, version)
        start = int(self.headers["Range"][6:-1]) if in_part else 0
        self.send_response(206 if start else 200)
        self.send_header("ETag", version)
        self.send_header("Content-Length", str(len(content) - start))
        self.end_headers()
        server.requests.append(self.path)
        self.wfile.write(content[start:][: server.cut_after(len(server.requests))])
        return None

    def log_message(self, *arguments):
        pass


class Hub(Flaky):
    """As much of the Hugging Face Hub's API as listing and reading the data set me/set takes."""

    def do_GET(self):
        path = unquote(self.path.partition("?")[0])
        if refusal := self.server.failure(path):
            return self.reply(b"", *refusal)
        if found := re.search("/resolve/([^/]+)/(.*)", path):
            self.server.requests.append(found[1])
            start, end = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            return self.reply(Path("hub", found[2]).read_bytes()[start : end + 1])
        if not (found := re.search("/tree/[^/]+(.*)", path)):
            return self.reply(json.dumps({"id": "me/set", "sha": COMMIT}).encode())
        folder = Path("hub" + found[1])
        found = folder.rglob("*") if "recursive=true" in self.path.lower() else folder.iterdir()
        return self.describe(found)

    def do_POST(self):
        asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
        self.describe(Path("hub", name) for name in asked)

    def describe(self, paths):
        entries = [
            {"type": "file" if x.is_file() else "directory", "path": x.as_posix()[4:], "size": x.stat().st_size}
            for x in paths
            if x.exists()
        ]
        self.reply(json.dumps([entry | {"oid": "0"} for entry in entries]).encode())

    def reply(self, content, status=200, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(content)), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    write_numbered_shards("s", [100, 100])
    with ThreadingHTTPServer(("127.0.0.1", 0), Flaky) as server:
        server.handle_error = lambda *arguments: None  # A reader may hang up once it has what it needs.
        server.ranges, server.requests, server.cut_after = True, [], lambda request: None
        server.seen, server.failure, server.retry_after = [], lambda path: None, "0"
        server.url = f"http://127.0.0.1:{server.server_port}/s"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def keys(url):
    return [int(record.key) for record in open_source(url).records()]


@pytest.mark.parametrize("ranges", [True, False])
def test_dropped_connections_neither_repeat_nor_lose_samples(server, ranges):
    server.ranges = ranges
    server.cut_after = lambda request: 30_001 if request % 3 else None
    assert keys(server.url + "/{0..1}.tar") == list(range(200))
    assert len(server.requests) > 4


@pytest.mark.parametrize("ranges", [True, False])
def test_a_shard_that_is_replaced_during_a_download_is_not_spliced(server, ranges):
    def replace_and_drop(request):
        Path("s/0.tar").write_bytes(Path("s/1.tar").read_bytes())
        return 30_001

    source = open_source(server.url + "/0.tar")
    server.ranges, server.cut_after = ranges, replace_and_drop
    with pytest.raises(UserError, match=r"0\.tar was replaced while it was being read"):
        list(source.records())


def test_a_zip_is_fetched_once_in_whatever_order_it_is_read(server):
    with zipfile.ZipFile("s/x.zip", "w") as archive:
        for number in range(20):
            archive.writestr(f"{number}.png", bytes(100_000))
    assert len(list(open_source(server.url + "/x.zip").read_part(0, seed=1))) == 20
    assert len(server.requests) == 1


def test_a_public_bucket_needs_no_credentials(monkeypatch):
    class NoCredentialsError(Exception):
        pass

    def connect(scheme, anon=False):
        def open_object(url, mode):
            if not anon:
                raise NoCredentialsError
            content = Path(url.removeprefix("s3://")).read_bytes()
            return type("Object", (io.BytesIO,), {"size": len(content), "details": {}})(content)

        return SimpleNamespace(open=open_object)

    write_numbered_shards("bucket", [3])
    monkeypatch.setattr(fsspec, "filesystem", connect)
    try:
        assert keys("s3://bucket/0.tar") == [0, 1, 2]
    finally:
        retries.anonymous.clear()


def test_a_server_that_never_delivers_is_given_up_on(server):
    server.cut_after = lambda request: 0
    with pytest.raises(UserError, match=r"cannot read http://.*/0\.tar"):
        keys(server.url + "/0.tar")


def test_a_missing_url_is_named(server):
    with pytest.raises(UserError, match=r"cannot read http://.*/9\.tar.*FileNotFound"):
        keys(server.url + "/9.tar")


def test_training_streams_from_urls_through_workers(server, train):
    results = train(f"data.train={server.url}/{{0..1}}.tar", "data.cache=false", "data.workers=2")
    assert results["run"]["steps"] == 4
    assert "/s/" not in Path("run/results.json").read_text()


@pytest.mark.parametrize("url", ["simplecache::http://127.0.0.1/x.tar", "ssh://127.0.0.1/x.tar"])
def test_other_protocols_are_refused(url):
    with pytest.raises(UserError, match="must start with"):
        keys(url)


def test_a_signature_is_sent_as_given_and_shown_nowhere(server):
    signed = server.url.replace("://", "://me:hunter2@") + "/0.tar?X-Sig=hunter2%2Fa%3D%7E&Expires="
    source = open_source(signed + "1")
    assert ("/s/0.tar?X-Sig=hunter2%2Fa%3D%7E&Expires=1", "Basic bWU6aHVudGVyMg==") in server.seen
    assert "hunter2" not in str(source) + "".join(record.name + record.key for record in source.records())
    assert source.fingerprint() == open_source(signed + "2").fingerprint() == open_source(signed + "3").fingerprint()
    for status in (403, 404, 500):
        server.failure = lambda path, status=status: status
        with pytest.raises(UserError, match=r"cannot read http://\*\*\*@") as refusal:
            keys(signed)
        assert "hunter2" not in str(refusal.value)
    with pytest.raises(UserError, match="Give the whole URL again"):
        keys(urls.cleaned(signed))


def test_a_shard_that_changes_on_the_server_changes_the_fingerprint(server):
    before = open_source(server.url + "/{0..1}.tar").fingerprint()
    write_numbered_shards("s", [100, 50])
    assert open_source(server.url + "/{0..1}.tar").fingerprint() != before


def test_a_manifest_that_the_server_fails_to_give_is_not_taken_for_none(server):
    pack("s", Path("packed"), shard_images=100)
    url = server.url.removesuffix("s") + "packed/"
    assert open_source(url).length == 200
    assert open_source(url).fingerprint() == open_source("packed").fingerprint()
    server.failure = lambda path: 503 if "manifest" in path else None
    with pytest.raises(UserError, match=r"manifest\.json.*503"):
        open_source(url + "shard-00000.tar")


def test_retry_after_is_obeyed_unless_it_is_too_long(server, monkeypatch):
    pauses = []
    monkeypatch.setattr(retries.time, "sleep", pauses.append)
    server.failure, server.retry_after = lambda path: None if pauses else 429, "7"
    assert (len(keys(server.url + "/0.tar")), pauses) == (100, [7])
    server.failure, server.retry_after = lambda path: 503, "Fri, 01 Jan 2100 00:00:00 GMT"
    with pytest.raises(UserError, match="asks for a wait"):
        keys(server.url + "/0.tar")


def test_a_gzip_of_several_members_is_read_whole(server):
    content = Path("s/0.tar").read_bytes()
    Path("s/a b.tar.gz").write_bytes(gzip.compress(content[:5000]) + gzip.compress(content[5000:]))
    assert keys(server.url + "/a b.tar.gz") == list(range(100))


@pytest.mark.parametrize("ranges", [True, False])
def test_parquet_and_zip_are_read_at_urls(server, ranges):
    server.ranges = ranges
    contents = [np.random.default_rng(number).bytes(300_000) for number in range(8)]
    pyarrow.parquet.write_table(pyarrow.table({"image": contents}), "s/x.parquet", row_group_size=3)
    with zipfile.ZipFile("s/x.zip", "w") as archive:
        for number, content in enumerate(contents):
            archive.writestr(f"{number}.png", content)
    for name in ("x.parquet", "x.zip"):
        assert [record.content for record in open_source(f"{server.url}/{name}").records()] == contents


def test_a_signal_ends_the_wait_for_a_stalled_server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as silent:

        def interrupt_once_connected():
            with silent.accept()[0] as connection:
                connection.recv(1)
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                stopped.wait()

        stopped = threading.Event()
        threading.Thread(target=interrupt_once_connected, daemon=True).start()
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            keys(f"http://127.0.0.1:{silent.getsockname()[1]}/0.tar")
        signal.signal(signal.SIGINT, handler)
        stopped.set()


@pytest.fixture
def hub(server, monkeypatch):
    server.RequestHandlerClass = Hub
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": server.url.removesuffix("/s"), "token": False})
    return server


def put(name, *numbers):
    Path("hub", name).parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table({"image": list(map(numbered, numbers))}), f"hub/{name}")


def contents(url, split="train"):
    return [record.content for record in open_source(url, split=split).records()]


def test_the_hub_is_read_at_one_commit_with_a_folder_for_each_split(hub):
    put("default/train/0000.parquet", 0)
    put("default/query/0000.parquet", 1)
    assert contents("hf://datasets/me/set", None) == [numbered(1), numbered(0)]
    assert contents("hf://datasets/me/set#query") == [numbered(1)]
    assert set(hub.requests) == {COMMIT}


def test_the_hubs_rate_limit_is_waited_out(hub, monkeypatch):
    put("train-0.parquet", 0)
    pauses = []
    monkeypatch.setattr(retries.time, "sleep", pauses.append)
    hub.failure = lambda path: None if sum(pauses) >= 200 else (429, {"RateLimit": '"api";r=0;t=200'})
    assert contents("hf://datasets/me/set") == [numbered(0)]


def test_a_gated_set_asks_for_a_login(hub):
    put("train-0.parquet", 0)
    hub.failure = lambda path: "/resolve/" in path and (401, {"X-Error-Code": "GatedRepo"})
    with pytest.raises(UserError, match=r"gated or private.*hf auth login"):
        contents("hf://datasets/me/set")


def test_a_data_set_on_the_hub_is_streamed_by_split(hub):
    put("small/train-00000.parquet", 0, 1)
    put("small/train-00001.parquet", 2)
    put("small/test-00000.parquet", 3)
    put("large/train-00000.parquet", 4)
    assert contents("hf://datasets/me/set/small") == [numbered(0), numbered(1), numbered(2)]
    assert contents("hf://datasets/me/set#test") == contents("hf://datasets/me/set/*/test-*") == [numbered(3)]
    assert contents("hf://datasets/me/set@main/small/#test") == [numbered(3)]
    with pytest.raises(UserError, match="several sets: large, small"):
        contents("hf://datasets/me/set")


def test_the_download_command_lays_out_what_the_recipes_name(server, monkeypatch):
    planes = np.random.default_rng(0).integers(0, 256, (3, 32, 32), dtype=np.uint8)
    batches = {f"bin/{name}.bin": bytes([7]) + planes.tobytes() for name in ("data_batch_1", "test_batch")}
    photos = {f"imagenette2/{split}/{n}/1.JPEG": numbered(0) for split in ("train", "val") for n in ("n01", "n02")}
    for name, members in (("cifar10", batches), ("imagenette", photos)):
        checksum = hashlib.md5(Path(write_tar(f"s/{name}.tgz", members, "w:gz")).read_bytes()).hexdigest()
        monkeypatch.setitem(download.ARCHIVES, name, (f"{server.url}/{name}.tgz", checksum))
    download.main(["cifar10", "imagenette"])
    for split in ("train", "val"):
        cifar, imagenette = (
            open_source(
                tomllib.loads((ROOT / f"recipes/{name}/byol.toml").read_text())["data"][split].removeprefix("../../")
            )
            for name in ("cifar10", "imagenette")
        )
        assert (cifar.classes, imagenette.classes) == (("7",), ("n01", "n02"))
        assert (np.asarray(Image.open(io.BytesIO(cifar.first[0].content))) == planes.transpose(1, 2, 0)).all()
    Path("s/cifar10.tgz").write_bytes(b"another file")
    with pytest.raises(UserError, match="published checksum"):
        download.download("cifar10", Path("elsewhere"))
    assert not list(Path("elsewhere").iterdir())
