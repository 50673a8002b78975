"""Layers that a GPU runs in another form than PyTorch's, which is slow on a stack or does not repeat its bits."""

import functools
from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

MOST_PATCH_ENTRIES = 2**25


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, clients: int, stride: tuple, padding: tuple) -> Tensor:
    """Each client's convolution of its own channels, as one batched product. cuDNN launches kernels for each group."""
    padded = functional.pad(x.movedim(1, -1), (0, 0, padding[1], padding[1], padding[0], padding[0]))
    windows = padded.unflatten(3, (clients, -1)).unfold(1, weight.shape[2], stride[0])
    windows = windows.unfold(2, weight.shape[3], stride[1]).permute(3, 0, 1, 2, 5, 6, 4)
    matrices, size = weight.movedim(1, -1).reshape(clients, 1, len(weight) // clients, -1).mT, windows.shape[1:4]
    # A thin layer's gradient is a small matrix of very long sums. A product for each sample shares them out.
    parts = len(x) if size[1] * size[2] > 2 * matrices.shape[3] else 1
    out = windows.reshape(clients, parts, -1, matrices.shape[2]) @ matrices
    out = out.view(clients, *size, -1).permute(1, 2, 3, 0, 4).flatten(3).contiguous()
    return (out if bias is None else out + bias.to(out.dtype)).movedim(-1, 1)


def max_pool3d(x: Tensor, sizes: Sequence[Sequence[int]], ceil_mode: bool) -> Tensor:
    """Within each slice, and then across them. PyTorch's own adds the errors of overlapping windows in any order.

    `sizes` are the window, the stride, the padding and the dilation.
    """
    pool = functools.partial(functional.max_pool2d, ceil_mode=ceil_mode)
    planes = pool(x.flatten(1, 2), *(size[1:] for size in sizes))
    across = ((size[0], unit) for size, unit in zip(sizes, (1, 1, 0, 1)))
    out = pool(planes.reshape(*x.shape[:3], -1), *across)
    return out.unflatten(3, planes.shape[2:])
