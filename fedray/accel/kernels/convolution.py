"""Each client's convolution of its own channels, as products that read the image's patches in place."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedray.accel.kernels import first_order, images
from fedray.accel.kernels.matrices import copy_rows, multiply, offsets
from fedray.accel.kernels.pooled_backward import PIECES, backward_through_argmax
from fedray.accel.kernels.simd import LANES

_ZERO_AND_ONE = torch.tensor([[0.0], [1.0]], device="cpu")


class Geometry:
    """Where pixels, taps and clients lie: in the folded images, in each client's padded copy, and in the weights.

    A bias is one more tap, whose inputs are ones that lie behind the padded copies.
    """

    def __init__(
        self, shape: tuple, weight: tuple, biased: bool, clients: int, stride: tuple, padding: tuple, dilation: tuple
    ) -> None:
        (samples, _, *sides), (rows, self.channels, *kernel) = shape, weight
        outputs, taps = rows // clients, math.prod(weight[1:])
        padded = (samples, self.channels, *(side + 2 * pad for side, pad in zip(sides, padding)))
        ends = [(side - (k - 1) * d - 1) // s + 1 for side, k, d, s in zip(padded[2:], kernel, dilation, stride)]
        self.shape, self.out, self.size = shape, (samples, rows, *ends), clients * math.prod(padded)
        self.valid = min(ends) > 0 and min(padding) >= 0 and shape[1] == clients * self.channels and not rows % clients
        if not self.valid:
            return
        sample, _, *steps = images.strides(padded)
        out_sample, _, *out_steps = images.strides(self.out)
        jumps, spread = ([a * b for a, b in zip(steps, factors)] for factors in (stride, dilation))

        def line(count: int, step: int = 1) -> np.ndarray:
            return offsets((count,), (step,))

        def pixels(sides: Sequence[int], sample: int, steps: Sequence[int]) -> np.ndarray:
            # Batches of nearly one size share a table.
            return offsets((1 << (samples - 1).bit_length(), *sides), (sample, *steps))[: samples * math.prod(sides)]

        own, window = line(clients, math.prod(padded)), offsets((*kernel, self.channels), (*spread, 1))
        corner = sum(pad * step for pad, step in zip(padding, steps))
        self.folded = (line(clients, self.channels), pixels(sides, math.prod(shape[1:]), images.strides(shape)[2:]))
        self.interior = (own + corner, pixels(sides, sample, steps))
        self.patches = (own, pixels(ends, sample, jumps), np.append(window, self.size) if biased else window)
        self.outputs = (line(clients, outputs), pixels(ends, out_sample, out_steps), line(outputs))
        self.taps, self.jumps, self.solid_rows = taps, jumps, dilation[-1] == 1
        length = self.length = taps + biased
        self.weights = (line(clients, outputs * length), line(length), line(outputs, length))
        # Backward spreads each error over one row of its patch at a time, down the image so that stores do not overlap.
        row = kernel[-1] * self.channels
        down, patches_down = pixels(ends[::-1], out_sample, out_steps[::-1]), pixels(ends[::-1], sample, jumps[::-1])
        self.errors = (self.outputs[0].repeat(taps // row), down, line(outputs))
        self.patch_rows = (np.add.outer(own, window[::row]).ravel(), patches_down, window[:row])
        self.weight_rows = (offsets((clients, taps // row), (outputs * length, row)), self.weights[2], line(row))


geometry = functools.lru_cache(512)(Geometry)


def fold(stack: Tensor) -> Tensor:
    """From samples × clients × channels × …, to a packed image with the clients side by side in its channels."""
    samples, clients, channels, *sides = stack.shape
    source, out = images.packed(stack.flatten(0, 1)), images.empty((samples, clients * channels, *sides))
    pixels, size = math.prod(sides), channels * math.prod(sides)
    for_each = offsets((samples, clients), (clients * size, channels)), offsets((pixels,), (clients * channels,))
    own = offsets((samples * clients,), (size,)), offsets((pixels,), (channels,))
    copy_rows(out, *for_each, source, *own, channels)
    return out


class ThinConvolution:
    """One call of a convolution, with its inputs as the kernels read them."""

    @torch.no_grad()
    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None, places: Geometry) -> None:
        self.inputs, self.version, self.places = (x, weight, bias), x._version, places
        taps = weight.detach().movedim(1, -1).flatten(1)
        self.matrix = taps.contiguous() if bias is None else torch.cat([taps, bias[:, None]], dim=1)
        """Each output channel's taps, and then its bias."""
        self.padded = x.new_zeros(places.size) if bias is None else x.new_empty(2, places.size).copy_(_ZERO_AND_ONE)
        copy_rows(self.padded, *places.interior, images.packed(x), *places.folded, places.channels)

    def lazy_output(self) -> tuple[Tensor, Callable[[Tensor], None]]:
        """The output as autograd knows it, and what writes its numbers into it."""
        return _Convolution.apply(*self.inputs, self), self._write

    def _write(self, out: Tensor) -> None:
        places = self.places
        multiply(out, *places.outputs, self.padded, *places.patches, self.matrix, *places.weights, False, 0, 0)

    def gradients(self, errors: Tensor, wanted: tuple[bool, ...]) -> tuple[Tensor | None, ...]:
        places, spread, change = self.places, None, None
        if wanted[0]:
            spread, left = self.padded.new_zeros(places.size), (errors, *places.errors)
            multiply(spread, *places.patch_rows, *left, self.matrix, *places.weight_rows, True, 0, 0)
        if any(wanted[1:]):
            change, (clients, pixels, taps) = torch.empty_like(self.matrix), places.patches
            left = (self.padded, clients, taps, pixels)
            multiply(change, *places.weights, *left, errors, *places.outputs, False, 0, 0)
        return self.shaped(spread, change)

    def pooled_gradients(
        self, errors: Tensor, argmax: Tensor, window: tuple[int, ...], wanted: tuple[bool, ...]
    ) -> tuple[Tensor | None, ...]:
        """The same, from the errors of the output's maxima."""
        spread, change = self.padded.new_zeros(self.places.size) if wanted[0] else None, torch.zeros_like(self.matrix)
        tensors = self.padded, spread, self.matrix, change, errors, argmax
        backward_through_argmax(*tensors, *_argmax_places(self.places, window))
        return self.shaped(spread, change)

    def shaped(self, spread: Tensor | None, change: Tensor | None) -> tuple[Tensor | None, ...]:
        (_, weight, bias), places, back = self.inputs, self.places, None
        if spread is not None:
            back = images.empty(places.shape)
            copy_rows(back, *places.folded, spread, *places.interior, places.channels)
        if change is None:
            return back, None, None
        taps = change.as_strided(weight.shape, (places.length, *images.strides(weight.shape)[1:]))
        return back, taps, None if bias is None else change[:, -1]


def made(out: Tensor) -> ThinConvolution | None:
    """The convolution that a tensor comes straight from, unless the model wants to see the tensor's gradient."""
    call = None if out._backward_hooks or out.retains_grad else getattr(out.grad_fn, "convolution", None)
    return call if call and not out._version and call.inputs[0]._version == call.version else None


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, call: ThinConvolution) -> Tensor:
        ctx.convolution = call
        return images.empty(call.places.out)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        first_order()
        call, ctx.convolution = ctx.convolution, None  # The graph may outlive its backward pass.
        return *call.gradients(images.packed(grads[0]), ctx.needs_input_grad), None


@functools.lru_cache(512)
def _argmax_places(places: Geometry, window: tuple[int, ...]) -> tuple:
    (samples, rows, *ends), clients, taps = places.out, len(places.patches[0]), places.patches[2]
    _, corners, moves = images.tiles(ends, places.jumps, window)
    row = len(places.weight_rows[2])
    starts = [
        (start + lane, min(LANES, row - lane)) for start in range(0, places.taps, row) for lane in range(0, row, LANES)
    ]
    pieces = [(taps[start], start, count) for start, count in starts] + [(0, 0, 0)] * (-len(starts) % PIECES)
    sizes = (samples, clients, rows // clients, places.size // clients // samples, places.length)
    return sizes, corners, np.append(0, moves), np.array(pieces), places.length > places.taps
