"""Tensors of samples × channels × …, with the channels of a pixel side by side in memory."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fedray.accel.kernels.matrices import offsets

_FLOATS = torch.empty(0, dtype=torch.float32, device="cpu")


@functools.lru_cache(512)
def strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Those of a channels-last tensor."""
    return (math.prod(shape[1:]), 1, *(shape[1] * math.prod(shape[axis + 1 :]) for axis in range(2, len(shape))))


def tiles(sides: Sequence[int], steps: Sequence[int], window: tuple[int, ...]) -> tuple[tuple, np.ndarray, np.ndarray]:
    """How many windows fit side by side along each axis, and the offsets of their corners and of their taps."""
    ends = tuple(side // size for side, size in zip(sides, window))
    return ends, offsets(ends, tuple(step * size for step, size in zip(steps, window))), offsets(window, tuple(steps))


def empty(shape: tuple[int, ...], like: Tensor = _FLOATS) -> Tensor:
    return like.new_empty_strided(shape, strides(shape))


def packed(images: Tensor) -> Tensor:
    return images if images.stride() == strides(images.shape) else images.movedim(1, -1).contiguous().movedim(-1, 1)
