"""Checked downloads, which try again after a break and go on from where they stopped."""

import hashlib
import http.client
import ssl
import time
import urllib.error
import urllib.request
from http import HTTPStatus
from pathlib import Path

from filelock import FileLock

from fedray.base import files
from fedray.base.errors import InputError
from fedray.base.terminal import progress_bar

PAUSE_SECONDS = (0.25, 1.0, 3.0)
"""The waits between tries. A try that gets further than all before it starts this list anew."""
_SILENCE_SECONDS = 20
_BLOCK_BYTES = 2**18


def download(url: str, md5: str, target: Path) -> None:
    """Fetch a file unless it is there. It gets its name only once it is whole and has the published checksum."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(f".{target.name}.lock")):
            if not target.exists():
                _Transfer(url, md5, target).complete()
    except (OSError, http.client.HTTPException) as error:
        raise InputError(
            f"Could not download {target.name} ({error}). Try again, or fetch {url} yourself and save it as {target}, "
            "or point data.root or FEDRAY_DATA at a folder that has it."
        ) from None


class _Transfer:
    """One file on its way. What has arrived lies in a hidden file, which a later command continues."""

    def __init__(self, url: str, md5: str, target: Path) -> None:
        self.url = url
        self.md5 = md5
        self.target = target
        self.partial = target.with_name(f".{target.name}.partial")
        self.server_resumes = True

    @property
    def received(self) -> int:
        return self.partial.stat().st_size if self.partial.exists() else 0

    def complete(self) -> None:
        continued = self.received > 0
        self._fetch_with_retries()
        if continued and not self._has_checksum():
            # What an earlier command left may have been damaged since, or belong to another version of the file.
            self.partial.unlink()
            self._fetch_with_retries()
        if not self._has_checksum():
            self.partial.unlink()
            raise OSError("what arrived does not have the published checksum")
        files.sync(self.partial)
        self.partial.replace(self.target)

    def _fetch_with_retries(self) -> None:
        pauses = list(PAUSE_SECONDS)
        furthest = self.received
        while True:
            try:
                return self._fetch_rest()
            except (OSError, http.client.HTTPException) as error:
                if self.received > furthest:
                    pauses = list(PAUSE_SECONDS)
                    furthest = self.received
                if not pauses or not _may_pass(error):
                    if not self.server_resumes:
                        self.partial.unlink(missing_ok=True)
                    raise
            time.sleep(pauses.pop(0))

    def _fetch_rest(self) -> None:
        start = self.received
        request = urllib.request.Request(self.url, headers={"Range": f"bytes={start}-"} if start else {})
        try:
            response = urllib.request.urlopen(request, timeout=_SILENCE_SECONDS)
        except urllib.error.HTTPError as error:
            if start and error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return  # Nothing lies beyond what has arrived.
            raise
        resumed = response.status == HTTPStatus.PARTIAL_CONTENT
        if start:
            self.server_resumes = resumed
        with (
            response,
            self.partial.open("ab" if resumed else "wb") as file,
            progress_bar(f"Downloading {self.target.name}", response.length) as advance,
        ):
            while block := response.read1(_BLOCK_BYTES):
                file.write(block)
                advance(len(block))
            if response.length:
                raise ConnectionError(f"the connection ended {response.length:,} bytes early")

    def _has_checksum(self) -> bool:
        with self.partial.open("rb") as file:
            return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest() == self.md5


def _may_pass(error: BaseException) -> bool:
    """Say whether another try could go better. A missing file, an unknown host or a full disk will stay as it is."""
    if isinstance(error, urllib.error.HTTPError):
        busy = error.code in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
        return busy or error.code >= HTTPStatus.INTERNAL_SERVER_ERROR
    cause = error.reason if isinstance(error, urllib.error.URLError) else error
    return isinstance(cause, ConnectionError | TimeoutError | ssl.SSLEOFError | http.client.HTTPException)
