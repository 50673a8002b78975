"""The same settings give the same bytes only with a fixed thread count and seeded global generators."""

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
"""With deterministic algorithms this flag makes PyTorch fill each new tensor, which costs a GPU kernel each time."""


@contextlib.contextmanager
def seeded(rng: np.random.Generator, device: torch.device = CPU) -> Iterator[None]:
    """Seed the global generators from `rng`, and restore them afterwards.

    Models draw their initial weights and their dropout from the global generators.
    """
    seed = int(rng.integers(2**32))
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextlib.contextmanager
def pinned(threads: int, device: torch.device = CPU, strict: bool = True) -> Iterator[None]:
    """Fix the thread count and a GPU's choice of kernels, and restore both afterwards.

    The order of a sum, and so its last bits, depends on them. On a GPU, attention keeps to one order only if `strict`.
    But then an operation that has no deterministic kernel raises, where it would otherwise warn.
    """
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        undo.enter_context(_blas().limit(limits=threads))
        # NumPy need not warn, since an update that is not finite is rejected and reported.
        undo.enter_context(np.errstate(all="ignore"))
        undo.enter_context(torch.enable_grad())
        if device.type == "cuda":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            undo.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
            torch.use_deterministic_algorithms(True, warn_only=not strict)
            undo.callback(setattr, deterministic, _FILL, getattr(deterministic, _FILL))
            setattr(deterministic, _FILL, False)
            undo.enter_context(torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False))
        yield


def borrow(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Return an array as a tensor, which must not be written to: on the CPU it may view read-only shared memory."""
    with contextlib.nullcontext() if array.flags.writeable else warnings.catch_warnings(action="ignore"):
        return torch.from_numpy(array).to(device, non_blocking=True)


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
