"""Downloads from a loopback server that breaks off, is busy, or cannot resume."""

import hashlib
import http.server
import random
import threading
from pathlib import Path

import pytest

from fedray.base.errors import InputError
from fedray.data import download

CONTENT = random.Random(0).randbytes(1000)
TARGET = Path("data/set.npz")


class Handler(http.server.BaseHTTPRequestHandler):
    """Each request takes the script's next step: a status to refuse with, or a number of bytes to send."""

    def do_GET(self):
        server = self.server
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        server.starts.append(start)
        step = server.script.pop(0) if server.script else len(CONTENT)
        if isinstance(step, http.HTTPStatus) or start >= len(CONTENT):
            return self.send_error(step if start < len(CONTENT) else 416)
        start = start if server.resumes else 0
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(CONTENT) - start))
        self.end_headers()
        return self.wfile.write(CONTENT[start : start + step])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(download, "PAUSE_SECONDS", (0, 0, 0))
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.script, server.starts, server.resumes = [], [], True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def fetch(server, content=CONTENT):
    download.download(f"http://127.0.0.1:{server.server_port}/set.npz", hashlib.md5(content).hexdigest(), TARGET)


def kept():
    return {path.name: path.read_bytes() for path in TARGET.parent.iterdir() if path.suffix != ".lock"}


def test_a_download_goes_on_from_every_break(server):
    server.script = [100, 100, http.HTTPStatus.SERVICE_UNAVAILABLE, 100, 100, 100]
    fetch(server)
    assert server.starts == [0, 100, 200, 200, 300, 400, 500] and kept() == {"set.npz": CONTENT}


def test_the_next_command_goes_on_from_where_the_last_gave_up(server):
    server.script = [600, 0, 0, 0]
    with pytest.raises(InputError, match="400 bytes early"):
        fetch(server)
    assert not TARGET.exists()
    fetch(server)
    assert server.starts == [0, 600, 600, 600, 600] and kept() == {"set.npz": CONTENT}


def test_a_server_that_cannot_resume_sends_it_all_again(server):
    server.script, server.resumes = [600, 300], False
    fetch(server)
    assert kept() == {"set.npz": CONTENT}


@pytest.mark.parametrize("left", [CONTENT, b"damaged", bytes(2000)], ids=["whole", "damaged", "too long"])
def test_whatever_was_left_behind_gives_the_right_file(server, left):
    TARGET.parent.mkdir()
    Path("data/.set.npz.partial").write_bytes(left)
    fetch(server)
    assert kept() == {"set.npz": CONTENT}


def test_a_missing_or_wrong_file_is_asked_for_once_and_leaves_nothing(server):
    server.script = [http.HTTPStatus.NOT_FOUND]
    with pytest.raises(InputError, match="404"):
        fetch(server)
    with pytest.raises(InputError, match="published checksum"):
        fetch(server, b"something else")
    assert server.starts == [0, 0] and kept() == {}
