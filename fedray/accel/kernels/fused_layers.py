"""The layers that follow a convolution run in one pass over memory: normalisation, ReLU and max-pooling.

Any of the three may be left out. The argmax that the forward pass saves is a float tensor shaped like the output. It
counts a window's taps from 1, and is 0 where the ReLU let nothing through.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedray.accel.kernels import can_run, images, refuse_second_derivative
from fedray.accel.kernels.compiling import inlined, kernel
from fedray.accel.kernels.convolution import ThinConvolution
from fedray.accel.kernels.normalisation import CENTRE, COEFFICIENTS, GAIN, SHIFT, SLOPE, Statistics
from fedray.accel.kernels.planes import PlaneGeometry, Planes, add_weight_gradient, allocate_plane, is_real, read_plane
from fedray.accel.kernels.simd import (
    FLOAT_BYTES,
    LANES,
    at,
    fma,
    full,
    keep_alive,
    load,
    store,
    where_above,
    where_equal,
    zeros,
)
from fedray.accel.kernels.tables import offsets

_LEAST_PIXELS = 16
"""PyTorch's own layers are quicker on images of fewer pixels."""

_Saved = dict[str, Tensor | None]
"""Filling the output puts here what the backward pass needs: `argmax`, and the `input` at each argmax."""


def can_fuse(x: Tensor, *per_channel: Tensor | None) -> bool:
    """Return whether the fused layers can take this input, with these tensors of one entry for each channel."""
    return (
        all(tensor is not None and tensor.shape == x.shape[1:2] and tensor.is_contiguous() for tensor in per_channel)
        and x.dim() > 3
        and x.shape[2:].numel() >= _LEAST_PIXELS
        and can_run(x, *per_channel)
    )


class _Pooling(NamedTuple):
    """The tables lead into a plane, and are those of `images.Windows`."""

    output_shape: tuple[int, ...]
    corners: np.ndarray
    taps: np.ndarray
    uncovered: np.ndarray
    """This table leads to the pixels at the edges that are in no window."""


@dataclass(frozen=True)
class FusedLayers:
    """This describes a source of planes, and the layers that are applied to it."""

    source: Planes
    statistics: Statistics | None = None
    relu: bool = False
    window: tuple[int, ...] | None = None
    """Max-pooling uses windows of this size, which do not overlap. It gives the same before the ReLU as after it."""

    def lazy_output(self, into: Tensor | None = None) -> tuple[Tensor, Callable[[Tensor], None]]:
        """Return the output, which is in autograd's graph but holds no values yet, and a function that fills it.

        An in-place ReLU passes its input as `into`, which then becomes the output.
        """
        saved: _Saved = {}
        convolution = self.source.producer() if self.window and not self.statistics else None
        if convolution and convolution.geometry.has_contiguous_patch_rows:
            out = _PooledConvolution.apply(into, self, saved, convolution, *convolution.inputs)
        else:
            weight_and_bias = (self.statistics.weight, self.statistics.bias) if self.statistics else (None, None)
            out = _FusedLayers.apply(into, self, saved, *weight_and_bias, *self.source.inputs)
        return out, functools.partial(self._fill, saved, out.requires_grad)

    @property
    def pooling(self) -> _Pooling:
        """Without max-pooling, each pixel counts as a window of its own."""
        shape = self.source.shape
        return _pooling(shape, self.source.geometry.pixel_step, self.window or (1,) * (len(shape) - 2))

    def _fill(self, saved: _Saved, needs_grad: bool, out: Tensor) -> None:
        source = self.source
        pooling = self.pooling
        coefficients = self.statistics.coefficients if self.statistics else None
        argmax = torch.empty_like(out) if needs_grad and self.window else None
        # A normalisation's gradient needs the input at each argmax. Without pooling, a stored image is just that.
        source_serves = source.weights is None and not self.window
        argmax_input = torch.empty_like(out) if needs_grad and self.statistics and not source_serves else None
        _forward(
            source.x,
            source.weights,
            source.geometry,
            coefficients,
            out,
            argmax,
            argmax_input,
            self.relu,
            pooling.corners,
            pooling.taps,
        )
        saved["argmax"] = argmax
        saved["input"] = source.x if source_serves else argmax_input


@functools.lru_cache(512)
def _pooling(shape: tuple[int, ...], pixel_step: int, window: tuple[int, ...]) -> _Pooling:
    samples, channels, *sides = shape
    steps = images.strides((1, pixel_step, *sides))[2:]
    windows = images.windows(sides, steps, window)
    uncovered = np.setdiff1d(offsets(tuple(sides), steps), np.add.outer(windows.corners, windows.taps))
    return _Pooling((samples, channels, *windows.counts), windows.corners, windows.taps, uncovered)


def _unfilled_output(ctx: Any, into: Tensor | None, layers: FusedLayers) -> Tensor:
    ctx.set_materialize_grads(False)  # If an in-place ReLU takes this node's place, the node gets None and not zeros.
    if into is None:
        return images.empty(layers.pooling.output_shape)
    ctx.mark_dirty(into)
    return into


class _FusedLayers(torch.autograd.Function):
    """This puts fused layers into autograd's graph. Its forward pass only allocates the output."""

    @staticmethod
    def forward(ctx: Any, into: Tensor | None, layers: FusedLayers, saved: _Saved, *inputs: Tensor | None) -> Tensor:
        out = _unfilled_output(ctx, into, layers)
        ctx.state = layers, saved
        # Without pooling no argmax is saved. The ReLU's output serves as one, being above 0 where a pixel got through.
        ctx.save_for_backward(out if layers.relu and not layers.window else None)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        layers, saved = ctx.state
        ctx.state = None  # The graph may outlive its backward pass, and must not keep these tensors alive.
        if grads[0] is None:
            return (None,) * len(ctx.needs_input_grad)
        refuse_second_derivative()
        source = layers.source
        pooling = layers.pooling
        grad_output = images.channels_last(grads[0])
        argmax_input = saved["input"]
        argmax = saved["argmax"] if layers.window else ctx.saved_tensors[0]
        grad_source = source.new_gradient()
        counts = coefficients = grad_weight = grad_bias = None
        if statistics := layers.statistics:
            counts = statistics.counts
            coefficients, grad_weight, grad_bias = statistics.differentiate(argmax_input, grad_output, argmax)
        _backward(
            source.x,
            source.weights,
            source.geometry,
            grad_source,
            counts,
            coefficients,
            grad_output,
            argmax,
            pooling.corners,
            pooling.taps,
            pooling.uncovered,
        )
        return None, None, None, grad_weight, grad_bias, *source.gradients(grad_source)


class _PooledConvolution(torch.autograd.Function):
    """This is one node from a convolution's inputs to its pooled output, so that backward visits only the maxima."""

    @staticmethod
    def forward(
        ctx: Any, into: Tensor | None, layers: FusedLayers, saved: _Saved, convolution: ThinConvolution, *inputs: Any
    ) -> Tensor:
        ctx.state = convolution, layers.window, saved
        return _unfilled_output(ctx, into, layers)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        convolution, window, saved = ctx.state
        ctx.state = None
        if grads[0] is None:
            return (None,) * len(ctx.needs_input_grad)
        refuse_second_derivative()
        grad_output = images.channels_last(grads[0])
        gradients = convolution.pooled_gradients(grad_output, saved["argmax"], window, ctx.needs_input_grad[4:])
        return None, None, None, None, *gradients


@inlined
def _load_coefficients(coefficients: int, offset: int, channels: int, count: int, plain_slope: float) -> tuple:
    """Return the centre, the slope, the shift and the gain of `count` channels, as vectors.

    Without a normalisation `coefficients` is 0, and they are 0, `plain_slope`, 0 and 1.
    """
    zero = zeros(LANES)
    if not coefficients:
        return zero, full(zero, plain_slope), zero, full(zero, 1)
    centre = load(zero, at(coefficients, offset + CENTRE * channels), count)
    slope = load(zero, at(coefficients, offset + SLOPE * channels), count)
    shift = load(zero, at(coefficients, offset + SHIFT * channels), count)
    gain = load(zero, at(coefficients, offset + GAIN * channels), count)
    return centre, slope, shift, gain


@kernel
def _forward(
    x: int,
    weights: int,
    geometry: PlaneGeometry,
    coefficients: int,
    out: int,
    argmax: int,
    argmax_input: int,
    relu: bool,
    corners: np.ndarray,
    taps: np.ndarray,
) -> None:
    """Write the output, each window's argmax, and the input at that argmax. The last two may be 0."""
    zero = zeros(LANES)
    one = full(zero, 1)
    # A ReLU acts as one more tap of each window, whose number is 0 and whose value is 0.
    initial_maximum = full(zero, 0 if relu else -np.inf)
    initial_tap = full(zero, 0 if relu else 1)
    channels = geometry.planes * geometry.channels
    memory, scratch = allocate_plane(geometry)
    for sample in range(geometry.samples):
        for plane in range(geometry.planes):
            pixels = read_plane(x, weights, geometry, sample, plane, scratch)
            out_offset = sample * len(corners) * channels + plane * geometry.channels
            plane_offset = COEFFICIENTS * sample * channels + plane * geometry.channels
            for corner in corners:
                for channel in range(0, geometry.channels, LANES):
                    count = geometry.channels - channel
                    window = pixels + FLOAT_BYTES * (corner + channel)
                    centre, slope, shift, _ = _load_coefficients(
                        coefficients, plane_offset + channel, channels, count, 1.0
                    )
                    maximum = initial_maximum
                    best_tap = initial_tap
                    best_input = zero
                    tap_number = zero
                    for tap in range(len(taps)):
                        tap_number = tap_number + one
                        pixel = load(zero, at(window, taps[tap]), count)
                        value = fma(pixel - centre, slope, shift)
                        best_tap = where_above(value, maximum, tap_number, best_tap)
                        best_input = where_above(value, maximum, pixel, best_input)
                        maximum = where_above(value, maximum, value, maximum)
                    store(at(out, out_offset + channel), maximum, count)
                    if argmax:
                        store(at(argmax, out_offset + channel), best_tap, count)
                    if argmax_input:
                        store(at(argmax_input, out_offset + channel), best_input, count)
                out_offset += channels
    keep_alive(memory)


@kernel
def _backward(
    x: int,
    weights: int,
    geometry: PlaneGeometry,
    grad_source: int,
    counts: int,
    coefficients: int,
    grad_output: int,
    argmax: int,
    corners: np.ndarray,
    taps: np.ndarray,
    uncovered: np.ndarray,
) -> None:
    """Write the gradient of a stored image to `grad_source`, or add that of a recomputed convolution's weights to it.

    The gradient of each output goes to its window's argmax. With a normalisation, every pixel also gets a gradient
    through the statistics.
    """
    zero = zeros(LANES)
    one = full(zero, 1)
    channels = geometry.planes * geometry.channels
    memory, scratch = allocate_plane(geometry)
    for sample in range(geometry.samples):
        for plane in range(geometry.planes):
            if weights and not is_real(counts, plane, sample):  # A recomputed plane is one client's.
                continue
            pixels = read_plane(x, weights, geometry, sample, plane, scratch) if coefficients else 0
            # The gradient of a recomputed plane overwrites the plane, each pixel after it has been read.
            grad_plane = scratch if weights else grad_source + FLOAT_BYTES * sample * geometry.sample_step
            out_offset = sample * len(corners) * channels + plane * geometry.channels
            plane_offset = COEFFICIENTS * sample * channels + plane * geometry.channels
            for corner in corners:
                for channel in range(0, geometry.channels, LANES):
                    count = geometry.channels - channel
                    centre, slope, shift, gain = _load_coefficients(
                        coefficients, plane_offset + channel, channels, count, 0.0
                    )
                    grad_maximum = load(zero, at(grad_output, out_offset + channel), count)
                    best_tap = load(zero, at(argmax, out_offset + channel), count) if argmax else one
                    if len(taps) == 1:  # The argmax may be the ReLU's output, in which any positive value means tap 1.
                        best_tap = where_above(best_tap, zero, one, zero)
                    tap_number = zero
                    for tap in range(len(taps)):
                        tap_number = tap_number + one
                        offset = corner + taps[tap] + channel
                        gradient = zero
                        if coefficients:
                            gradient = fma(load(zero, at(pixels, offset), count) - centre, slope, shift)
                        gradient = where_equal(best_tap, tap_number, fma(grad_maximum, gain, gradient), gradient)
                        store(at(grad_plane, offset), gradient, count)
                out_offset += channels
            for pixel in uncovered:
                for channel in range(0, geometry.channels, LANES):
                    count = geometry.channels - channel
                    centre, slope, shift, _ = _load_coefficients(
                        coefficients, plane_offset + channel, channels, count, 0.0
                    )
                    gradient = zero
                    if coefficients:
                        gradient = fma(load(zero, at(pixels, pixel + channel), count) - centre, slope, shift)
                    store(at(grad_plane, pixel + channel), gradient, count)
            if weights:
                add_weight_gradient(x, grad_source, geometry, sample, plane, scratch)
    keep_alive(memory)
