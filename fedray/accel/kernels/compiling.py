"""These decorators compile Python functions with Numba."""

import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from fedray.accel.kernels import addresses, listener

_NOT_FOR_PYTHON = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}

inlined = numba.njit(**_NOT_FOR_PYTHON, forceinline=True)
"""This compiles a function that only compiled code calls, and copies it into each caller."""

not_inlined = numba.njit(**_NOT_FOR_PYTHON)
"""This compiles a function that only compiled code calls, and that is too large to copy into each caller.

Numba compiles it again for each literal argument, so callers write `np.bool_(True)` and not `True`.
"""


def kernel(function: Callable) -> Callable[..., None]:
    """Compile a function that Python calls with tensors, and that returns nothing. The result is cached on disk."""
    # Numba checks only the kernel's own file before it trusts its cache, and not the files of what the kernel calls.
    # It names a cache file after the function, so a digest of all those files in the name keeps stale code out.
    function.__qualname__ += "_" + _digest_of_sources(Path(inspect.getfile(function)).parent)
    compiled = numba.njit(cache=True, nogil=True, error_model="numpy")(function)

    def run(*args: Any) -> None:
        if listen := listener.get():
            listen(compiled, args)
        compiled(*addresses(args))

    return run


def _digest_of_sources(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.glob("[!.]*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
