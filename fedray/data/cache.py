"""Decoded and unpacked images on disk, which every process of a node maps rather than copies."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

import platformdirs
import xxhash
from filelock import FileLock

from fedray.base import files
from fedray.base.errors import InputError

MAX_UNPACKED_BYTES = 128 * 2**30


def cached(source: str, inputs: list[Path], make: Callable[[Path], None]) -> Path:
    """The `.npy` file that `make` writes for a source. It is made again, and replaced, when an input changes."""
    folder = Path(os.environ.get("FEDRAY_CACHE") or platformdirs.user_cache_dir("fedray")).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    stats = [(str(path), (stat := path.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path in inputs]
    prefix, version = (xxhash.xxh3_64_hexdigest(repr(value).encode()) for value in (source, stats))
    target = folder / f"{prefix}-{version}.npy"
    with FileLock(folder / f"{prefix}.lock"):
        if not target.exists():
            for outdated in folder.glob(f"{prefix}-*.npy"):
                outdated.unlink()
            with files.replacing(target) as partial:
                make(partial)
    return target


def check_room(source: str, size: int, target: Path | None = None) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise InputError(f"{source} unpacks to {size / 2**30:,.0f} GiB; the limit is 128. Use smaller images.")
    if target and size > shutil.disk_usage(target.parent).free:
        raise InputError(f"{source} needs {size / 2**30:.1f} GiB in {target.parent}. Make room, or set FEDRAY_CACHE.")
