"""Checked downloads that leave either the whole file or nothing."""

import hashlib
import http.client
import urllib.request
from pathlib import Path

from filelock import FileLock

from fedray.base import files
from fedray.base.errors import InputError
from fedray.base.terminal import progress_bar


def download(url: str, md5: str, target: Path) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(f".{target.name}.lock")):
            if target.exists():
                return
            digest = hashlib.md5(usedforsecurity=False)
            with (
                urllib.request.urlopen(url, timeout=20) as response,
                files.replacing(target) as partial,
                partial.open("wb", buffering=0) as file,
                progress_bar(f"Downloading {target.name}", response.length) as advance,
            ):
                while block := response.read(2**18):
                    file.write(block)
                    digest.update(block)
                    advance(len(block))
                if digest.hexdigest() != md5:
                    raise OSError("what arrived does not have the published checksum")
    except (OSError, http.client.HTTPException) as error:
        raise InputError(
            f"Could not download {target.name} ({error}). Fetch {url} yourself and save it as {target}, "
            "or point data.root or FEDRAY_DATA at a folder that has it."
        ) from None
