"""The kernels take images in channels-last order, in which the channels of a pixel lie side by side in memory.

An image's shape is samples × channels × height × width, or has any other number of spatial axes.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedray.accel.kernels.tables import offsets

_FLOAT32_ON_CPU = torch.empty(0, dtype=torch.float32, device="cpu")


class Windows(NamedTuple):
    """These pooling windows lie side by side in an image."""

    counts: tuple[int, ...]
    """So many windows fit along each spatial axis."""
    corners: np.ndarray
    """This table leads from the image's first pixel to each window's first pixel."""
    taps: np.ndarray
    """This table leads from a window's first pixel to each of its pixels."""


@functools.lru_cache(512)
def strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the strides of a channels-last tensor of this shape."""
    spatial = (shape[1] * math.prod(shape[axis + 1 :]) for axis in range(2, len(shape)))
    return (math.prod(shape[1:]), 1, *spatial)


def windows(sides: Sequence[int], steps: Sequence[int], window: tuple[int, ...]) -> Windows:
    """Divide an image into windows. Along each axis it has `sides` pixels, which lie `steps` floats apart."""
    counts = tuple(side // size for side, size in zip(sides, window))
    window_steps = tuple(step * size for step, size in zip(steps, window))
    return Windows(counts, offsets(counts, window_steps), offsets(window, tuple(steps)))


def empty(shape: tuple[int, ...], like: Tensor = _FLOAT32_ON_CPU) -> Tensor:
    return like.new_empty_strided(shape, strides(shape))


def channels_last(images: Tensor) -> Tensor:
    """Return the images in channels-last order with no gaps. They are copied only if they are not so already."""
    if images.stride() == strides(images.shape):
        return images
    return images.movedim(1, -1).contiguous().movedim(-1, 1)
