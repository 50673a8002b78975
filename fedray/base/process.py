"""These functions tune the processes that fedray starts. A user's own process is left as it is."""

import contextlib
import ctypes
import gc
import platform
from collections.abc import Iterator

# These are the numbers of glibc's options, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8


def keep_freed_memory() -> None:
    """Make glibc keep freed memory. By default it returns large blocks at once, and each batch faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 2**30)
        mallopt(_M_TOP_PAD, 2**26)
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_ARENA_MAX, 1)


@contextlib.contextmanager
def loading_for_good() -> Iterator[None]:
    """Keep the garbage collector away from all the objects that exist when this block ends, both now and later.

    A large import makes a million objects that never die, and walking them takes time.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
