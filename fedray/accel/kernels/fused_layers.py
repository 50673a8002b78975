"""What follows a convolution, in one pass over memory: normalisation, ReLU and max-pooling, each if wanted."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedray.accel.kernels import convolution, first_order, images, suit
from fedray.accel.kernels.matrices import offsets
from fedray.accel.kernels.normalisation import Statistics
from fedray.accel.kernels.planes import Form, Planes, add_gradient, is_real, new_room, plane
from fedray.accel.kernels.simd import (
    LANES,
    at,
    full,
    fused,
    helper,
    kernel,
    load,
    store,
    where_above,
    where_equal,
    zeros,
)

_LARGE_PLANE = 16
"""Images of fewer pixels are quicker left to PyTorch."""


def can_fuse(x: Tensor, *per_channel: Tensor | None) -> bool:
    whole = all(one is not None and one.shape == x.shape[1:2] and one.is_contiguous() for one in per_channel)
    return whole and x.dim() > 3 and x.shape[2:].numel() >= _LARGE_PLANE and suit(x, *per_channel)


@dataclass(frozen=True)
class FusedLayers:
    source: Planes
    statistics: Statistics | None = None
    relu: bool = False
    window: tuple[int, ...] | None = None
    """For maxima, in windows that do not overlap. They are the same before the ReLU as after it."""

    def lazy_output(self, into: Tensor | None = None) -> tuple[Tensor, Callable[[Tensor], None]]:
        """The result as autograd knows it, and what writes its numbers into it."""
        kept: list[Tensor | None] = []
        if self.window and not self.statistics and (call := self.source.maker()) and call.places.solid_rows:
            out = _PooledConvolution.apply(into, self, kept, call, *call.inputs)
        else:
            affine = (self.statistics.weight, self.statistics.bias) if self.statistics else (None, None)
            out = _FusedLayers.apply(into, self, kept, *affine, *self.source.inputs)
        return out, functools.partial(self._write, kept, out.requires_grad)

    @property
    def windows(self) -> tuple[tuple[int, ...], np.ndarray, np.ndarray, np.ndarray]:
        """Without pooling, each pixel is a window of its own."""
        shape = self.source.shape
        return _windows(shape, self.source.form.step, self.window or (1,) * (len(shape) - 2))

    def _write(self, kept: list[Tensor | None], training: bool, out: Tensor) -> None:
        """Backward needs each window's winner and, with statistics, the winner's input."""
        source, terms = self.source, self.statistics.terms if self.statistics else None
        argmax = torch.empty_like(out) if training and self.window else None
        at_hand = source.x if source.weights is None and not self.window else None
        chosen = torch.empty_like(out) if training and self.statistics and at_hand is None else None
        _forward(source.x, source.weights, source.form, terms, out, argmax, chosen, self.relu, *self.windows[1:3])
        kept += argmax, at_hand if chosen is None else chosen


@functools.lru_cache(512)
def _windows(shape: tuple[int, ...], step: int, window: tuple[int, ...]) -> tuple:
    """The output's shape; and in a plane, the windows' corners, their taps, and the pixels that are in no window."""
    steps = images.strides((1, step, *shape[2:]))[2:]
    ends, corners, taps = images.tiles(shape[2:], steps, window)
    rest = np.setdiff1d(offsets(tuple(shape[2:]), steps), np.add.outer(corners, taps))
    return (*shape[:2], *ends), corners, taps, rest


def _result(ctx: Any, into: Tensor | None, layers: FusedLayers) -> Tensor:
    ctx.set_materialize_grads(False)  # An in-place ReLU may take this node's place.
    if into is None:
        return images.empty(layers.windows[0])
    ctx.mark_dirty(into)
    return into


class _FusedLayers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, into: Tensor | None, layers: FusedLayers, kept: list, *inputs: Tensor | None) -> Tensor:
        out, ctx.work = _result(ctx, into, layers), (layers, kept)
        ctx.save_for_backward(out if layers.relu and not layers.window else None)  # A pixel wins if it passes the ReLU.
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (layers, kept), ctx.work = ctx.work, None  # The graph may outlive its backward pass.
        if grads[0] is None:
            return (None,) * len(ctx.needs_input_grad)
        first_order()
        source, statistics, errors, (argmax, chosen) = layers.source, layers.statistics, images.packed(grads[0]), kept
        argmax, gradient = argmax if layers.window else ctx.saved_tensors[0], source.new_gradient()
        terms, weight, bias = statistics.differentiate(chosen, errors, argmax) if statistics else (None,) * 3
        tensors = gradient, statistics.counts if statistics else None, terms, errors, argmax
        _backward(source.x, source.weights, source.form, *tensors, *layers.windows[1:])
        return None, None, None, weight, bias, *source.gradients(gradient)


class _PooledConvolution(torch.autograd.Function):
    """One node from a convolution's inputs to the maxima, so that backward need visit only the winners."""

    @staticmethod
    def forward(
        ctx: Any, into: Tensor | None, layers: FusedLayers, kept: list, call: convolution.ThinConvolution, *inputs: Any
    ) -> Tensor:
        ctx.work = call, layers.window, kept
        return _result(ctx, into, layers)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (call, window, kept), ctx.work = ctx.work, None
        if grads[0] is None:
            return (None,) * 7
        first_order()
        errors, wanted = images.packed(grads[0]), ctx.needs_input_grad[4:]
        return None, None, None, None, *call.pooled_gradients(errors, kept[0], window, wanted)


@helper
def _terms(terms: int, start: int, channels: int, count: int, slope: float) -> tuple:
    """Some planes' four terms. Without statistics they are 0, `slope`, 0 and 1."""
    zero = zeros(LANES)
    if not terms:
        return zero, full(zero, slope), zero, full(zero, 1)
    centre, slopes = load(zero, at(terms, start), count), load(zero, at(terms, start + channels), count)
    shift, factor = (
        load(zero, at(terms, start + 2 * channels), count),
        load(zero, at(terms, start + 3 * channels), count),
    )
    return centre, slopes, shift, factor


@kernel
def _forward(
    x: int,
    weights: int,
    form: Form,
    terms: int,
    out: int,
    argmax: int,
    chosen: int,
    relu: bool,
    corners: np.ndarray,
    taps: np.ndarray,
) -> None:
    """`winners` gets each maximum's tap, from 1, or 0 for the ReLU's zero; `chosen` its input. Either may be null."""
    zero, (memory, room), width, channels = zeros(LANES), new_room(form), form.width, form.parts * form.width
    floor, nobody, one = full(zero, 0 if relu else -np.inf), full(zero, 0 if relu else 1), full(zero, 1)
    for sample in range(form.samples):
        for part in range(form.parts):
            pixels, place = plane(x, weights, form, sample, part, room), sample * len(corners) * channels + part * width
            for corner in corners:
                for lane in range(0, width, LANES):
                    count, start = width - lane, pixels + 4 * (corner + lane)
                    first = 4 * sample * channels + part * width + lane
                    centre, slope, shift, _ = _terms(terms, first, channels, count, 1.0)
                    best, argmax_tap, source, number = floor, nobody, zero, zero
                    for tap in range(len(taps)):
                        pixel, number = load(zero, at(start, taps[tap]), count), number + one
                        value = fused(pixel - centre, slope, shift)
                        argmax_tap = where_above(value, best, number, argmax_tap)
                        source, best = where_above(value, best, pixel, source), where_above(value, best, value, best)
                    store(at(out, place + lane), best, count)
                    if argmax:
                        store(at(argmax, place + lane), argmax_tap, count)
                    if chosen:
                        store(at(chosen, place + lane), source, count)
                place += channels
    memory[0] = 0  # Numba frees an array after its last use by name.


@kernel
def _backward(
    x: int,
    weights: int,
    form: Form,
    gradient: int,
    counts: int,
    terms: int,
    errors: int,
    argmax: int,
    corners: np.ndarray,
    taps: np.ndarray,
    rest: np.ndarray,
) -> None:
    """Each error goes to its window's winner. With statistics, every pixel also gets a part through them."""
    zero, (memory, room), width, channels = zeros(LANES), new_room(form), form.width, form.parts * form.width
    one = full(zero, 1)
    for sample in range(form.samples):
        for part in range(form.parts):
            if weights and not is_real(counts, part, sample):
                continue
            pixels = plane(x, weights, form, sample, part, room) if terms else 0
            back = room if weights else gradient + 4 * sample * form.sample_size
            place, first = sample * len(corners) * channels + part * width, 4 * sample * channels + part * width
            for corner in corners:
                for lane in range(0, width, LANES):
                    count, number = width - lane, zero
                    centre, slope, shift, factor = _terms(terms, first + lane, channels, count, 0.0)
                    error = load(zero, at(errors, place + lane), count)
                    argmax_tap = load(zero, at(argmax, place + lane), count) if argmax else one
                    argmax_tap = where_above(argmax_tap, zero, one, zero) if len(taps) == 1 else argmax_tap
                    for tap in range(len(taps)):
                        pixel, number = corner + taps[tap] + lane, number + one
                        value = fused(load(zero, at(pixels, pixel), count) - centre, slope, shift) if terms else zero
                        store(
                            at(back, pixel), where_equal(argmax_tap, number, fused(error, factor, value), value), count
                        )
                place += channels
            for corner in rest:
                for lane in range(0, width, LANES):
                    count, pixel = width - lane, corner + lane
                    centre, slope, shift, _ = _terms(terms, first + lane, channels, count, 0.0)
                    value = fused(load(zero, at(pixels, pixel), count) - centre, slope, shift) if terms else zero
                    store(at(back, pixel), value, count)
            if weights:
                add_gradient(x, gradient, form, sample, part, room)
    memory[0] = 0
