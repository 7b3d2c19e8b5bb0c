import errno
import hashlib
import socket
import threading
import urllib.error
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from pipeline import UserError
from pipeline.common.download_errors import describe_download_failure
from pipeline.data import download
from pipeline.models.download import download_weights

CONTENT = b"pretrained weights"
REVISION = "a" * 40


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.request_count += 1
        self.send_response(self.server.status)
        self.send_header("X-Repo-Commit", REVISION)
        self.send_header("ETag", f'"{hashlib.sha256(CONTENT).hexdigest()}"')
        self.send_header("Content-Length", str(len(CONTENT)))
        self.send_header("Retry-After", "30")
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.server.content)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A loopback server in place of the hub and of a data set's publisher."""
    with HTTPServer(("127.0.0.1", 0), HubHandler) as server:
        vars(server).update(status=200, content=CONTENT, request_count=0)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setitem(download.SOURCES, "food101", download.DatasetSource(f"{url}/data.tar", "0" * 32))
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "cause"),
    [(429, "rate.*30 seconds"), (403, "forbidden"), (404, "no such file"), (503, "server failed"), (None, "refused")],
)
def test_a_failed_download_names_its_cause(status, cause, hub, tmp_path):
    hub.status = status
    if status is None:
        hub.shutdown()
        hub.server_close()
    with pytest.raises(UserError, match=cause):
        download_weights("owner/model", REVISION)
    with pytest.raises(UserError, match=cause):
        download.download_dataset("food101", tmp_path / "data")


def test_a_short_body_is_an_interrupted_connection(hub, tmp_path):
    hub.content = CONTENT[:5]
    with pytest.raises(UserError, match="interrupted"):
        download.download_dataset("food101", tmp_path / "data")


def test_offline_mode_is_named_and_sends_nothing(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="HF_HUB_OFFLINE"):
        download_weights("owner/model", REVISION)
    assert hub.request_count == 0


def test_weights_with_the_wrong_hash_are_not_kept(hub, tmp_path):
    hub.content = CONTENT.upper()
    with pytest.raises(UserError, match="SHA-256"):
        download_weights("owner/model", REVISION)
    assert not any(file.is_file() and file.read_bytes() == hub.content for file in tmp_path.rglob("*"))
    hub.content = CONTENT
    path = download_weights("owner/model", REVISION)
    path.write_bytes(CONTENT.upper())  # as an earlier version may have cached it
    assert download_weights("owner/model", REVISION).read_bytes() == CONTENT
    hub.request_count = 0
    assert download_weights("owner/model", REVISION) == path
    assert hub.request_count == 0


@pytest.mark.parametrize(
    ("cause", "expected"),
    [(socket.gaierror(-2, "unknown"), "offline"), (OSError(errno.ENOSPC, "No space left"), "No space left")],
)
def test_a_chained_system_error_is_found(cause, expected):
    error = urllib.error.URLError(cause)
    error.__context__ = cause
    assert expected in describe_download_failure(error)


def test_weights_are_downloaded_with_timeouts_of_decades(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 10**9)
    assert download_weights("owner/model", REVISION).read_bytes() == CONTENT
