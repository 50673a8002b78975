"""What follows a convolution, in one pass over memory: normalisation, ReLU and max-pooling, each if wanted."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedray.kernels import convolution, first_order, images, suit
from fedray.kernels.matrices import offsets
from fedray.kernels.normalisation import Statistics
from fedray.kernels.simd import LANES, at, full, fused, helper, kernel, load, store, where_above, where_equal, zeros

_LARGE_PLANE = 32
"""Images of fewer pixels are quicker left to PyTorch."""


def suits_tail(x: Tensor, *per_channel: Tensor | None) -> bool:
    whole = all(one is not None and one.shape == x.shape[1:2] and one.is_contiguous() for one in per_channel)
    return whole and x.dim() > 3 and x.shape[2:].numel() >= _LARGE_PLANE and suit(x, *per_channel)


@dataclass(frozen=True)
class Tail:
    source: Tensor
    """A packed image."""
    statistics: Statistics | None = None
    relu: bool = False

    def promise(self, into: Tensor | None = None) -> Tensor:
        """The result, as autograd knows it, with its numbers left for `write`."""
        return self._apply(None, into)

    def write(self, out: Tensor) -> None:
        self._run((1,) * (out.dim() - 2), out, None, None)

    def pool(self, window: tuple[int, ...]) -> Tensor:
        """The result's maxima, in windows that do not overlap."""
        if self.statistics is None and (done := convolution.made(self.source)) and done.places.solid_rows:
            return _PooledConvolution.apply(*done.inputs, done, self, window)
        return self._apply(window, None)

    def _apply(self, window: tuple[int, ...] | None, into: Tensor | None) -> Tensor:
        affine = (self.statistics.weight, self.statistics.bias) if self.statistics else (None, None)
        return _Tail.apply(into, self.source, *affine, self, window)

    def _maxima(self, window: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor | None]:
        shape = _windows(self.source.shape, window)[0]
        results = images.empty(shape), images.empty(shape), images.empty(shape) if self.statistics else None
        self._run(window, *results)
        return results

    def _run(self, window: tuple[int, ...], *results: Tensor | None) -> None:
        tensors = (self.source, self.statistics.terms if self.statistics else None, *results)
        _forward(*tensors, self.relu, *_windows(self.source.shape, window)[1])


@functools.lru_cache(512)
def _windows(shape: tuple[int, ...], window: tuple[int, ...]) -> tuple[tuple[int, ...], tuple, np.ndarray]:
    """The output's shape; the samples, channels and windows of the input; and its pixels that are in no window."""
    sample, _, *steps = images.strides(shape)
    ends, corners, taps = images.tiles(shape[2:], steps, window)
    rest = np.setdiff1d(offsets(tuple(shape[2:]), tuple(steps)), np.add.outer(corners, taps))
    return (*shape[:2], *ends), (shape[0], sample, shape[1], corners, taps), rest


class _Tail(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, into: Tensor | None, x: Tensor, weight: Any, bias: Any, tail: Tail, window: Any) -> Tensor:
        winners: Tensor | None
        if window:
            out, winners, chosen = tail._maxima(window)
        else:  # Every pixel is a window of its own, which it wins if it passes the ReLU.
            out = images.empty(x.shape) if into is None else into
            winners, chosen, window = out if tail.relu else None, x, (1,) * (x.dim() - 2)
        if into is not None:
            ctx.mark_dirty(into)
        ctx.save_for_backward(winners, *(x, chosen) if tail.statistics else (None, None))
        ctx.set_materialize_grads(False)
        ctx.statistics, ctx.shape, ctx.window = tail.statistics, x.shape, window
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if grads[0] is None:  # An in-place ReLU has taken this node's place.
            return (None,) * 6
        first_order()
        (winners, x, chosen), errors, back = ctx.saved_tensors, images.packed(grads[0]), images.empty(ctx.shape)
        terms, weight, bias = ctx.statistics.differentiate(chosen, errors, winners) if ctx.statistics else (None,) * 3
        _, places, rest = _windows(ctx.shape, ctx.window)
        _backward(back, x, terms, errors, winners, *places, rest)
        return None, back, weight, bias, None, None


class _PooledConvolution(torch.autograd.Function):
    """One node from a convolution's inputs to the maxima, so that backward need visit only the winners."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, done: convolution.Done, tail: Tail, window: tuple[int, ...]
    ) -> Tensor:
        out, winners, _ = tail._maxima(window)
        ctx.save_for_backward(winners)
        ctx.done, ctx.window = done, window
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        first_order()
        errors, done, ctx.done = images.packed(grads[0]), ctx.done, None
        return *done.pooled_gradients(errors, *ctx.saved_tensors, ctx.window, ctx.needs_input_grad), None, None, None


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
    terms: int,
    out: int,
    winners: int,
    chosen: int,
    relu: bool,
    samples: int,
    size: int,
    channels: int,
    corners: np.ndarray,
    taps: np.ndarray,
) -> None:
    """`winners` gets each maximum's tap, from 1, or 0 for the ReLU's zero; `chosen` its input. Either may be null."""
    zero, place = zeros(LANES), 0
    floor, nobody, one = full(zero, 0 if relu else -np.inf), full(zero, 0 if relu else 1), full(zero, 1)
    for sample in range(samples):
        for corner in corners:
            for lane in range(0, channels, LANES):
                count, start = channels - lane, x + 4 * (sample * size + corner + lane)
                centre, slope, shift, _ = _terms(terms, 4 * sample * channels + lane, channels, count, 1.0)
                best, winner, source, number = floor, nobody, zero, zero
                for tap in range(len(taps)):
                    pixel, number = load(zero, at(start, taps[tap]), count), number + one
                    value = fused(pixel - centre, slope, shift)
                    winner, source = where_above(value, best, number, winner), where_above(value, best, pixel, source)
                    best = where_above(value, best, value, best)
                store(at(out, place + lane), best, count)
                if winners:
                    store(at(winners, place + lane), winner, count)
                if chosen:
                    store(at(chosen, place + lane), source, count)
            place += channels


@kernel
def _backward(
    back: int,
    x: int,
    terms: int,
    errors: int,
    winners: int,
    samples: int,
    size: int,
    channels: int,
    corners: np.ndarray,
    taps: np.ndarray,
    rest: np.ndarray,
) -> None:
    """Each error goes to its window's winner. With statistics, every pixel also gets a part through them."""
    zero, place = zeros(LANES), 0
    one = full(zero, 1)
    for sample in range(samples):
        for corner in corners:
            for lane in range(0, channels, LANES):
                count, number = channels - lane, zero
                centre, slope, shift, factor = _terms(terms, 4 * sample * channels + lane, channels, count, 0.0)
                error = load(zero, at(errors, place + lane), count)
                winner = load(zero, at(winners, place + lane), count) if winners else one
                winner = where_above(winner, zero, one, zero) if len(taps) == 1 else winner
                for tap in range(len(taps)):
                    pixel, number = sample * size + corner + taps[tap] + lane, number + one
                    value = fused(load(zero, at(x, pixel), count) - centre, slope, shift) if x else zero
                    store(at(back, pixel), where_equal(winner, number, fused(error, factor, value), value), count)
            place += channels
        for corner in rest:
            for lane in range(0, channels, LANES):
                count, pixel = channels - lane, sample * size + corner + lane
                centre, slope, shift, _ = _terms(terms, 4 * sample * channels + lane, channels, count, 0.0)
                value = fused(load(zero, at(x, pixel), count) - centre, slope, shift) if x else zero
                store(at(back, pixel), value, count)
