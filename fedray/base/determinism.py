"""Same settings, same bytes: pinned threads and seeded global generators, both put back afterwards."""

import contextlib
import functools
import os
import random
import warnings
from collections.abc import Iterator

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch.utils import deterministic

CPU = torch.device("cpu")
_FILL = "fill_uninitialized_memory"
"""On, it costs a kernel for each new tensor."""


@contextlib.contextmanager
def seeded(rng: np.random.Generator, device: torch.device = CPU) -> Iterator[None]:
    """Models draw their first weights and their dropout from the global generators."""
    seed, states = int(rng.integers(2**32)), (random.getstate(), np.random.get_state())
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


@contextlib.contextmanager
def pinned(threads: int, device: torch.device = CPU, strict: bool = True) -> Iterator[None]:
    """The order of a sum, and so its last bits, depends on the thread count and on a GPU's choice of kernels.

    Attention keeps to one order only if `strict`, but then an operation that cannot keep to one raises.
    """
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        undo.enter_context(_blas().limit(limits=threads))
        undo.enter_context(np.errstate(all="ignore"))  # What is not finite is rejected, and reported in words.
        undo.enter_context(torch.enable_grad())
        if device.type == "cuda":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            undo.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
            torch.use_deterministic_algorithms(True, warn_only=not strict)
            undo.callback(setattr, deterministic, _FILL, getattr(deterministic, _FILL))
            setattr(deterministic, _FILL, False)
            undo.enter_context(torch.backends.cudnn.flags(True, deterministic=True, allow_tf32=False))
        yield


def borrow(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """A tensor on an array that may be read-only shared memory. It must not be written to."""
    with contextlib.nullcontext() if array.flags.writeable else warnings.catch_warnings(action="ignore"):
        return torch.from_numpy(array).to(device, non_blocking=True)


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
