"""Decoded and unpacked images on disk, which every process of a node maps rather than copies.

A source has three names in the cache: `PREFIX-VERSION.npy` for its images, `PREFIX.lock`, and, while the holder of
that lock is at work, the hidden folder `.PREFIX.partial`.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

import platformdirs
import xxhash
from filelock import FileLock

from fedray.base import files
from fedray.base.errors import InputError, RunError, is_disk_full

MAX_UNPACKED_BYTES = 128 * 2**30
_UNFINISHED = re.compile(r"\.(?P<prefix>[0-9a-f]{8,16})\.(partial|raw)")


def cached(source: str, inputs: list[Path], make: Callable[[Path], None]) -> Path:
    """Return the `.npy` file that `make` writes for a source. It is made again, and replaced, when an input changes.

    `make` may keep other files beside the one that it is given: they are removed afterwards.
    """
    folder = _folder()
    prefix = _digest(source)
    target = folder / f"{prefix}-{_digest([_version(path) for path in inputs])}.npy"
    _remove_abandoned(folder)
    if os.path.exists(target):  # noqa: PTH110 - unlike Path.exists, it raises nothing for a folder that is shut.
        return target

    scratch = folder / f".{prefix}.partial"
    with contextlib.ExitStack() as held:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(folder / f"{prefix}.lock"))
            if target.exists():
                return target  # Another process made it while this one waited.
            for outdated in folder.glob(f"{prefix}-*.npy"):
                outdated.unlink()
            scratch.mkdir(mode=0o700, exist_ok=True)
        except OSError as error:
            raise InputError(_cannot_write(folder, error)) from None
        held.callback(shutil.rmtree, scratch, ignore_errors=True)

        partial = scratch / target.name
        try:
            make(partial)
            files.sync(partial)
        except OSError as error:
            if is_disk_full(error):
                raise RunError(_cannot_write(folder, error)) from None
            raise
        return partial.replace(target)


def check_room(source: str, size: int, target: Path | None = None) -> None:
    """Refuse a source that unpacks to `size` bytes, if that passes the limit or the room where `target` will lie."""
    if size > MAX_UNPACKED_BYTES:
        raise InputError(f"{source} unpacks to {size / 2**30:,.0f} GiB; the limit is 128. Use smaller images.")
    if target and size > shutil.disk_usage(target.parent).free:
        raise InputError(f"{source} needs {size / 2**30:.1f} GiB in {_folder()}. Make room, or set FEDRAY_CACHE.")


def _folder() -> Path:
    return Path(os.environ.get("FEDRAY_CACHE") or platformdirs.user_cache_dir("fedray")).absolute()


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(value).encode())


def _version(path: Path) -> tuple[str, int, int, int]:
    stat = path.stat()
    return str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _remove_abandoned(folder: Path) -> None:
    """Remove the images that killed processes left half written. Work whose lock is held is still going on."""
    with contextlib.suppress(OSError):
        for path in folder.iterdir():
            if unfinished := _UNFINISHED.fullmatch(path.name):
                # A lock that is held raises Timeout, which is an OSError.
                with contextlib.suppress(OSError), FileLock(folder / f"{unfinished['prefix']}.lock", timeout=0):
                    if path.is_dir():
                        shutil.rmtree(path)
                    else:
                        path.unlink()


def _cannot_write(folder: Path, error: OSError) -> str:
    return f"Cannot keep decoded images in {folder}: {error.strerror}. Set FEDRAY_CACHE to a folder that can take them."
