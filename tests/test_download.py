import hashlib
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from shuffletruffle.data import download
from shuffletruffle.data.download import RemoteFile, download_from_mirrors, get_cache_directory
from shuffletruffle.errors import UserError
from tests.support import find_free_port

BODY = bytes(range(256)) * 4000
SHA256 = hashlib.sha256(BODY).hexdigest()
pytestmark = pytest.mark.usefixtures("empty_download_cache")


class FaultyHandler(BaseHTTPRequestHandler):
    """Serves `BODY`. Each request consumes one entry of `server.faults`, in which None is a correct response."""

    def do_GET(self):
        fault = self.server.faults.pop(0)
        body = {"corrupt": BODY[::-1], "truncated": BODY[:999]}.get(fault, BODY)
        self.send_response(503 if fault == "unavailable" else 200)
        if fault != "no_length":
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:5000] if fault == "interrupted" else body)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def skip_retry_delays(monkeypatch):
    monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda seconds: None))


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), FaultyHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        server.remote = RemoteFile(f"http://127.0.0.1:{server.server_port}/data.bin", SHA256)
        yield server
        server.shutdown()


@pytest.fixture
def unresponsive_remote(monkeypatch):
    """A file on a server that accepts connections and never responds."""
    monkeypatch.setattr(download, "READ_TIMEOUT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield RemoteFile(f"http://127.0.0.1:{listener.getsockname()[1]}/other.bin", SHA256)


@pytest.mark.parametrize("fault", ["interrupted", "truncated", "corrupt", "unavailable"])
def test_failed_download_is_retried(server, fault):
    server.faults = [fault, None]
    assert download_from_mirrors([[server.remote]], "")[0].read_bytes() == BODY
    assert not server.faults


def test_response_without_content_length_is_accepted(server):
    server.faults = ["no_length"]
    assert download_from_mirrors([[server.remote]], "")[0].read_bytes() == BODY


def test_cached_file_is_not_downloaded_again(server):
    server.faults = [None, None]
    download_from_mirrors([[server.remote]], "")
    assert download_from_mirrors([[server.remote]], "")[0].read_bytes() == BODY
    assert server.faults == [None]


def test_corrupt_cached_file_is_downloaded_again(server):
    server.faults = [None, None]
    (path,) = download_from_mirrors([[server.remote]], "")
    path.write_bytes(b"corrupt")
    assert download_from_mirrors([[server.remote]], "")[0].read_bytes() == BODY


def test_timeout_falls_back_to_the_next_mirror(server, unresponsive_remote):
    server.faults = [None]
    assert download_from_mirrors([[unresponsive_remote], [server.remote]], "")[0].read_bytes() == BODY


def test_timeout_is_reported_in_a_few_words(unresponsive_remote, monkeypatch):
    monkeypatch.setattr(download, "RETRY_COUNT", 0)
    with pytest.raises(UserError, match=r"other\.bin: timed out\n"):
        download_from_mirrors([[unresponsive_remote]], "")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("corrupt", "the checksum does not match"),
        ("unavailable", "HTTP 503 Service Unavailable"),
        ("interrupted", "the connection closed before the end of the file"),
    ],
)
def test_failure_lists_one_short_cause_per_mirror(server, fault, cause):
    server.faults = [fault] * (1 + download.RETRY_COUNT)
    unreachable_remote = RemoteFile(f"http://127.0.0.1:{find_free_port()}/other.bin", SHA256)
    with pytest.raises(UserError) as error:
        download_from_mirrors([[unreachable_remote], [server.remote]], "Use a copy")
    assert str(error.value).splitlines() == [
        "the download failed:",
        f"  {unreachable_remote.url}: Connection refused",
        f"  {server.remote.url}: {cause}",
        "Use a copy",
    ]


def test_failed_download_leaves_no_file(server):
    server.faults = ["corrupt"] * (1 + download.RETRY_COUNT)
    with pytest.raises(UserError):
        download_from_mirrors([[server.remote]], "")
    assert not list(get_cache_directory().iterdir())


def test_cached_file_is_hashed_once(server, monkeypatch):
    server.faults = [None]
    download_from_mirrors([[server.remote]], "")
    hashed_paths = []
    monkeypatch.setattr(download, "compute_sha256", lambda path: hashed_paths.append(path) or SHA256)
    assert download_from_mirrors([[server.remote]], "") == hashed_paths


def test_proxy_failure_is_reported_without_the_password(server, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://me:secret@127.0.0.1:{find_free_port()}")
    for variable in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(variable, raising=False)
    with pytest.raises(UserError, match="the proxy failed") as error:
        download_from_mirrors([[server.remote]], "")
    assert "secret" not in str(error.value)
