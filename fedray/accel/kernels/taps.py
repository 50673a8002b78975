"""Wide convolutions on small images, as one product for each tap of the kernel, over the pixels that it meets.

On an image of 4×4 pixels a third of a plain convolution's work is on padding.
"""

import functools
import itertools

import numpy as np
from torch import Tensor

from fedray.accel.kernels import images
from fedray.accel.kernels.matrices import multiply, offsets

MOST_PIXELS = 64
_BAND = 2048
"""The input pixels that all taps visit before they move on, so that they stay in a core's cache."""


class Taps:
    """Images are packed, with the clients folded in. Weights are clients × outputs × a window's taps × channels."""

    def __init__(self, shape: tuple, weight: tuple, window: tuple | None, stride: tuple, padding: tuple) -> None:
        (samples, folded, *sides), (outputs, channels, *kernel) = shape, weight
        ends = [(side + 2 * pad - taps) // step + 1 for side, pad, taps, step in zip(sides, padding, kernel, stride)]
        clients, (top, bottom, left, right) = folded // channels, window or (0, kernel[0], 0, kernel[1])
        self.shape, self.out = shape, (samples, clients * outputs, *ends)
        self.valid = min(ends) > 0 and min(padding) >= 0
        row, band, self.pieces = (bottom - top) * (right - left) * channels, _BAND // (sides[0] * sides[1]), []
        self.channels, self.outputs = offsets((channels,), (1,)), offsets((outputs,), (1,))
        self.rows = offsets((outputs,), (row,))
        self.own_inputs, self.own_outputs = offsets((clients,), (channels,)), offsets((clients,), (outputs,))
        taps = list(enumerate(itertools.product(range(top, bottom), range(left, right)))) if self.valid else []
        for first, (number, tap) in itertools.product(range(0, samples, band), taps):
            read = [np.arange(end) * step + move - pad for end, step, move, pad in zip(ends, stride, tap, padding)]
            written = [np.flatnonzero((places >= 0) & (places < side)) for places, side in zip(read, sides)]
            some = np.arange(first, min(first + band, samples))
            sources = np.ravel_multi_index(np.ix_(some, *map(np.take, read, written)), (samples, *sides)).ravel()
            targets = np.ravel_multi_index(np.ix_(some, *written), (samples, *ends)).ravel()
            if len(targets):
                own_tap = offsets((clients,), (outputs * row,)) + number * channels
                self.pieces.append((sources * folded, targets * self.out[1], own_tap))

    def convolve(self, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
        out = images.empty(self.out)
        out.zero_() if bias is None else out.copy_(bias[:, None, None])
        for sources, targets, tap in self.pieces:
            left, right = (x, self.own_inputs, sources, self.channels), (weights, tap, self.channels, self.rows)
            multiply(out, self.own_outputs, targets, self.outputs, *left, *right, True, 0, 0)
        return out

    def spread(self, errors: Tensor, weights: Tensor) -> Tensor:
        """The input's gradient."""
        back = images.empty(self.shape).zero_()
        for sources, targets, tap in self.pieces:
            left, right = (errors, self.own_outputs, targets, self.outputs), (weights, tap, self.rows, self.channels)
            multiply(back, self.own_inputs, sources, self.channels, *left, *right, True, 0, 0)
        return back

    def add_gradient(self, target: Tensor, x: Tensor, errors: Tensor) -> None:
        """Add the weights' gradient to a tensor that is laid out as they are."""
        errors = images.packed(errors)
        for sources, targets, tap in self.pieces:
            left, right = (
                (errors, self.own_outputs, self.outputs, targets),
                (x, self.own_inputs, sources, self.channels),
            )
            multiply(target, tap, self.rows, self.channels, *left, *right, True, 0, 0)


taps = functools.lru_cache(512)(Taps)
