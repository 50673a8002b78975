"""Reading users' text files, and writing files that are either whole or absent."""

import contextlib
import errno
import json
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedray.base.errors import InputError, disk_full_error, is_disk_full

_NOT_WRITABLE = (errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EISDIR, errno.EEXIST)


def read_text(path: Path, max_bytes: int) -> str:
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(f"{path} is larger than the limit of {max_bytes // 1024:,} KiB for such a file.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.") from None


@contextlib.contextmanager
def naming_disk_errors(path: Path) -> Iterator[None]:
    """Turn a full disk, or a place that cannot be written to, into a message that names `path`."""
    try:
        yield
    except OSError as error:
        if is_disk_full(error):
            raise disk_full_error(path.parent) from error
        if error.errno in _NOT_WRITABLE:
            raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place.") from error
        raise


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a file to write, which takes the place of `path` once it is safely on disk."""
    partial = path.with_name(f".{secrets.token_hex(4)}.partial")
    try:
        with naming_disk_errors(path):
            yield partial
            sync(partial)
            partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of files, would survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write(path: Path, content: str | bytes | memoryview) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def write_json(path: Path, value: Any) -> None:
    write(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())
