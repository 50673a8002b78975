"""Tuning for the processes that fedray starts. A user's own process is left as it is."""

import contextlib
import ctypes
import gc
import platform
from collections.abc import Iterator


def keep_freed_memory() -> None:
    """By default glibc hands large blocks back at once, and every batch then pays to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_max, arena_max = -1, -2, -4, -8
        for option, value in ((trim_threshold, 2**30), (top_pad, 2**26), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)


@contextlib.contextmanager
def loading_for_good() -> Iterator[None]:
    """A large import makes a million objects that never die. The collector need not walk them, now or later."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
