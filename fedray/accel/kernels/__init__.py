"""This package holds CPU kernels for the small layers on which PyTorch's own arithmetic is slow.

Numba compiles each kernel on first use and caches it on disk. A kernel works on raw memory: it gets a tensor as the
address of its first entry, and a missing tensor as 0. An address counts bytes. An offset, a stride or a step counts
floats. A table is an array of offsets.

The other words that recur are these:

- A *folded* image holds the channels of all clients side by side, as samples × (clients · channels) × height × width.
- A *tap* is one position in a convolution's kernel or in a pooling window.
- A *patch* is all the inputs of one output pixel of a convolution: each channel at each tap.
- A *vector* is a SIMD register of `LANES` floats.
- `grad_x` is the gradient of the loss with respect to `x`, as in PyTorch.
"""

from collections.abc import Callable
from contextvars import ContextVar

import torch
from torch import Tensor

CAPABILITY = torch.backends.cpu.get_cpu_capability()
listener = ContextVar[Callable[[Callable, tuple], None] | None]("listener", default=None)
"""The listener is called with each kernel that runs and its arguments. A tape needs it, since PyTorch sees neither."""


def addresses(args: tuple) -> list:
    """Return the arguments as a kernel takes them: a tensor as the address of its first entry, and None as 0."""
    return [0 if arg is None else arg.data_ptr() if isinstance(arg, Tensor) else arg for arg in args]


def refuse_second_derivative() -> None:
    """Raise if autograd is recording this backward pass for a second derivative. It cannot see into a kernel."""
    if torch.is_grad_enabled():
        raise RuntimeError("This layer has no second derivative.")


def can_run(*tensors: Tensor | None) -> bool:
    """Return whether the kernels can run on these tensors, which takes float32 and one thread of an x86 processor.

    The kernels check nothing themselves, so a caller must ask before each call.
    """
    return (
        CAPABILITY in ("AVX2", "AVX512")
        and all(t is None or (t.is_cpu and t.dtype is torch.float32 and t.numel() > 0) for t in tensors)
        and torch.get_num_threads() == 1
        and not torch.is_autocast_enabled("cpu")
    )
