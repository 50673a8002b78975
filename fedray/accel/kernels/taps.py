"""A wide convolution on a small image runs as one matrix product for each tap, over the pixels that the tap meets.

This skips the padding, which is a third of a plain convolution's work on an image of 4×4 pixels.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fedray.accel.kernels import images
from fedray.accel.kernels.matrices import multiply
from fedray.accel.kernels.tables import line

MOST_PIXELS = 64
_BAND_PIXELS = 2048
"""All taps visit so many input pixels before they move on, so that those stay in a core's cache."""


class _TapProduct(NamedTuple):
    """These tables describe the product of one tap with one band of samples."""

    input_pixels: np.ndarray
    output_pixels: np.ndarray
    weights: np.ndarray
    """This table leads to the tap's first weight for each client."""


class Taps:
    """This runs the convolutions of one shape, unless `valid` is false.

    The images are folded and channels-last. The weights are clients × outputs × taps × channels. They hold only the
    taps inside `window`, which gives the top, bottom, left and right bounds, or all taps if it is None.
    """

    def __init__(self, shape: tuple, weight: tuple, window: tuple | None, stride: tuple, padding: tuple) -> None:
        samples, folded_channels, *sides = shape
        outputs, channels, *kernel = weight
        clients = folded_channels // channels
        out_sides = [
            (side + 2 * pad - size) // step + 1 for side, pad, size, step in zip(sides, padding, kernel, stride)
        ]
        top, bottom, left, right = window or (0, kernel[0], 0, kernel[1])
        weights_per_output = (bottom - top) * (right - left) * channels
        self.input_shape = shape
        self.output_shape = (samples, clients * outputs, *out_sides)
        self.valid = min(out_sides) > 0 and min(padding) >= 0
        # These tables lead to each client and each channel in a pixel, and to each output's row in the weights.
        self.input_clients = line(clients, channels)
        self.output_clients = line(clients, outputs)
        self.channels = line(channels)
        self.outputs = line(outputs)
        self.weight_rows = line(outputs, weights_per_output)
        self.products: list[_TapProduct] = []
        if not self.valid:
            return

        samples_in_band = _BAND_PIXELS // (sides[0] * sides[1])
        for first_sample in range(0, samples, samples_in_band):
            band = np.arange(first_sample, min(first_sample + samples_in_band, samples))
            for number, tap in enumerate(itertools.product(range(top, bottom), range(left, right))):
                (input_rows, output_rows), (input_columns, output_columns) = map(
                    _positions_met, sides, out_sides, stride, padding, tap
                )
                input_pixels = np.ravel_multi_index(np.ix_(band, input_rows, input_columns), (samples, *sides))
                output_pixels = np.ravel_multi_index(np.ix_(band, output_rows, output_columns), (samples, *out_sides))
                if output_pixels.size > 0:
                    product = _TapProduct(
                        input_pixels=input_pixels.ravel() * folded_channels,
                        output_pixels=output_pixels.ravel() * clients * outputs,
                        weights=line(clients, outputs * weights_per_output) + number * channels,
                    )
                    self.products.append(product)

    def convolve(self, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
        out = images.empty(self.output_shape)
        if bias is None:
            out.zero_()
        else:
            out.copy_(bias[:, None, None])
        for product in self.products:
            left = (x, self.input_clients, product.input_pixels, self.channels)
            right = (weights, product.weights, self.channels, self.weight_rows)
            multiply(out, self.output_clients, product.output_pixels, self.outputs, *left, *right, True, 0, 0)
        return out

    def input_gradient(self, grad_output: Tensor, weights: Tensor) -> Tensor:
        grad_input = images.empty(self.input_shape).zero_()
        for product in self.products:
            left = (grad_output, self.output_clients, product.output_pixels, self.outputs)
            right = (weights, product.weights, self.weight_rows, self.channels)
            multiply(grad_input, self.input_clients, product.input_pixels, self.channels, *left, *right, True, 0, 0)
        return grad_input

    def add_gradient(self, target: Tensor, x: Tensor, grad_output: Tensor) -> None:
        """Add the weights' gradient to a tensor that is laid out as the weights are."""
        grad_output = images.channels_last(grad_output)
        for product in self.products:
            left = (grad_output, self.output_clients, self.outputs, product.output_pixels)
            right = (x, self.input_clients, product.input_pixels, self.channels)
            multiply(target, product.weights, self.weight_rows, self.channels, *left, *right, True, 0, 0)


taps = functools.lru_cache(512)(Taps)


def _positions_met(side: int, out_side: int, stride: int, padding: int, tap: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the input positions that a tap meets along one axis, and the output positions that they add to."""
    inputs = np.arange(out_side) * stride + tap - padding
    outputs = np.flatnonzero((inputs >= 0) & (inputs < side))
    return inputs[outputs], outputs
