"""CPU arithmetic for the small layers on which PyTorch's own is slow. Numba compiles it on first use and caches it."""

from collections.abc import Callable
from contextvars import ContextVar

import torch
from torch import Tensor

CAPABILITY = torch.backends.cpu.get_cpu_capability()
listener = ContextVar[Callable[[Callable, tuple], None] | None]("listener", default=None)
"""Is told of each kernel that runs, and of its arguments, since PyTorch sees neither."""


def addresses(args: tuple) -> list:
    """A kernel gets a tensor as the address of its first entry, and None as 0."""
    return [0 if arg is None else arg.data_ptr() if isinstance(arg, Tensor) else arg for arg in args]


def first_order() -> None:
    """For a backward pass that autograd cannot see into. The probe then runs the model in a plainer form."""
    if torch.is_grad_enabled():
        raise RuntimeError("This layer has no second derivative.")


def suit(*tensors: Tensor | None) -> bool:
    """The kernels are for float32 on one thread of an x86 processor. They read raw memory, so ask before each call."""
    return (
        CAPABILITY in ("AVX2", "AVX512")
        and all(t is None or (t.is_cpu and t.dtype is torch.float32 and t.numel()) for t in tensors)
        and torch.get_num_threads() == 1
        and not torch.is_autocast_enabled("cpu")
    )
