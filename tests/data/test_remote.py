import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from collection import write_numbered_shards

from ssltk import UserError
from ssltk.data.sources import open_source, remote


class Flaky(BaseHTTPRequestHandler):
    def do_GET(self):
        server, file = self.server, Path(self.path.lstrip("/"))
        if not file.is_file():
            return self.send_error(404)
        content = file.read_bytes()
        start = int(self.headers["Range"][6:-1]) if server.ranges and self.headers["Range"] else 0
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(content) - start))
        self.end_headers()
        server.requests.append(self.path)
        self.wfile.write(content[start:][: server.cut_after(len(server.requests))])
        return None

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(remote, "FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    write_numbered_shards("s", [100, 100])
    with ThreadingHTTPServer(("127.0.0.1", 0), Flaky) as server:
        server.ranges, server.requests, server.cut_after = True, [], lambda request: None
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


@pytest.mark.parametrize("url", ["simplecache::http://127.0.0.1/x.tar", "ssh://127.0.0.1/x.tar"])
def test_other_protocols_are_refused(url):
    with pytest.raises(UserError, match="must start with"):
        keys(url)
