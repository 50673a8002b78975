"""The cache of decoded images, whole files, and the logs, on disks that fail."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from fedray.base import files
from fedray.base.errors import InputError, RunError
from fedray.data import cache
from fedray.reports.page import Page
from fedray.storage.folder import RunFolder

DECODING = """
import sys
from fedray.data import cache

def make(target):
    target.write_bytes(b"a patient's pixels")
    target.with_suffix(".raw").write_bytes(b"a patient's pixels")
    print(flush=True)
    sys.stdin.read()

cache.cached("slow", [], make)
"""


def write_pixels(target):
    target.write_bytes(b"pixels")


def fail_with(number):
    def fail(*arguments, **options):
        raise OSError(number, os.strerror(number))

    return fail


def contents():
    return sorted(path.read_bytes() for path in Path(".cache").rglob("*") if path.is_file() and path.suffix != ".lock")


def test_what_a_killed_process_was_decoding_goes_at_the_next_use_and_not_before():
    cache.cached("other", [], write_pixels)
    with subprocess.Popen([sys.executable, "-c", DECODING], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as decoder:
        decoder.stdout.readline()
        cache.cached("other", [], write_pixels)
        assert contents() == [b"a patient's pixels", b"a patient's pixels", b"pixels"]
        decoder.kill()
    for name in (".0a1b2c3d.partial", ".0a1b2c3d.raw"):  # An earlier version left them under such names.
        Path(".cache", name).write_bytes(b"a patient's pixels")
    Path(".cache/.notes.partial").write_bytes(b"the user's")
    cache.cached("other", [], write_pixels)
    assert contents() == [b"pixels", b"the user's"]


def test_a_page_that_cannot_be_written_is_named():
    Path("file").touch()
    with pytest.raises(InputError, match=r"Cannot write file/plan\.html"):
        Page(Path("file/plan.html"), "Plan", "", {}).write()


def test_a_changed_input_replaces_its_entry():
    source = Path("image")
    for content in (b"one", b"another"):
        source.write_bytes(content)
        cache.cached("source", [source], lambda target: target.write_bytes(source.read_bytes()))
    assert contents() == [b"another"]


def test_a_read_only_cache_serves_what_it_has_and_is_named_for_the_rest(monkeypatch):
    stored = cache.cached("stored", [], write_pixels)
    monkeypatch.setattr(os, "mkdir", fail_with(errno.EROFS))  # Permissions would not stop root.
    monkeypatch.setattr(os, "open", fail_with(errno.EROFS))
    assert cache.cached("stored", [], write_pixels) == stored
    with pytest.raises(InputError, match=r"\.cache: Read-only file system\. Set FEDRAY_CACHE"):
        cache.cached("new", [], write_pixels)


def test_a_cache_that_is_a_file_or_fills_up_is_named(monkeypatch):
    with pytest.raises(RunError, match=r"No space left on device\. Set FEDRAY_CACHE"):
        cache.cached("large", [], lambda target: (write_pixels(target), fail_with(errno.ENOSPC)()))
    assert contents() == []
    Path("file").touch()
    monkeypatch.setenv("FEDRAY_CACHE", "file/cache")
    with pytest.raises(InputError, match="Set FEDRAY_CACHE"):
        cache.cached("new", [], write_pixels)


@pytest.mark.parametrize(
    ("number", "kind", "message"),
    [
        (errno.ENOSPC, RunError, "The disk is full at folder"),
        (errno.EDQUOT, RunError, "The disk is full at folder"),
        (errno.EROFS, InputError, "Cannot write folder/file: Read-only file system"),
    ],
)
def test_a_write_that_fails_is_named_and_keeps_the_old_file(number, kind, message):
    path = Path("folder/file")
    path.parent.mkdir()
    files.write(path, "old")
    with pytest.raises(kind, match=message), files.replacing(path) as partial:
        partial.write_text("half of the n")
        fail_with(number)()
    assert [(found.name, found.read_text()) for found in path.parent.iterdir()] == [("file", "old")]


@pytest.mark.parametrize("line", [b'{"round": 2', b"\0\0\0", b"\xff", b"", b"[2]", b"{}", b'{"round": 2},{"round": 2}'])
def test_a_damaged_line_of_a_log_is_named(line):
    for name in ("history.jsonl", "events.jsonl"):
        Path(name).write_bytes(b'{"round": 1}\n' + line + b'\n{"round": 3}\n{"rou')
    folder = RunFolder(Path())
    with pytest.raises(InputError, match=r"events\.jsonl is damaged at line 2\."):
        folder.events()
    with pytest.raises(InputError, match=r"history\.jsonl is damaged at line 2\."):
        folder.history(after=1)
    assert folder.history(after=2) == [{"round": 3}]
