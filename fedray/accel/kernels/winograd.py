"""Each client's 3×3 convolution of its own channels, in a third of the multiplications: see `tiles`.

A band of tiles goes from pixels to terms, through its products and back to pixels while it is in a core's cache.
"""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedray.accel.kernels import first_order, images, tiles
from fedray.accel.kernels.matrices import band
from fedray.accel.kernels.simd import LANES, aligned, at, entry, helper, kernel, load, routine, store, whole, zeros
from fedray.accel.kernels.tiles import SIDE, SLOTS, TERMS

_BAND_FLOATS, _MANY_TILES = 2**16, 64


def pays(shape: tuple, weight: tuple, clients: int, padding: tuple) -> bool:
    """It needs channels to share each transform, and tiles that are mostly inside.

    The kernels' terms must stay in a core's cache, unless so many tiles share them that the next cache will do.
    """
    outputs, channels = weight[0] // clients, weight[1]
    fits = weight[2:] == (3, 3) and (shape[1], weight[0]) == (clients * channels, clients * outputs)
    ends = _ends(shape, padding)
    many = shape[0] * math.prod(ends) >= _MANY_TILES * SIDE**2
    filled = min(padding) >= 0 and all(end >= 6 or (end == SIDE and many) for end in ends)
    return fits and filled and min(outputs, channels) >= 12 and outputs * channels <= (128 if many else 64) ** 2


def _ends(shape: tuple, padding: tuple) -> list[int]:
    """The output's height and width."""
    return [side + 2 * pad - 2 for side, pad in zip(shape[2:], padding)]


def _tables(ends: list[int], sides: Any, side: int, padding: Any, channels: int) -> np.ndarray:
    """For each tile of the outputs, the offsets of a square of pixels in an image of `sides`."""
    down, across = (np.add.outer(np.arange(0, end, SIDE), np.arange(side)) - pad for end, pad in zip(ends, padding))
    down, across = down[:, None, :, None], across[None, :, None, :]
    inside = (down >= 0) & (down < sides[0]) & (across >= 0) & (across < sides[1])
    return np.where(inside, (down * sides[1] + across) * channels, -1).reshape(-1, side * side)


@functools.lru_cache(512)
def _geometry(shape: tuple, outputs: int, clients: int, padding: tuple) -> tuple[tuple[int, ...], tuple]:
    """The output's shape, and what the kernels need to know."""
    (samples, folded, *sides), ends = shape, _ends(shape, padding)
    tables = _tables(ends, sides, SIDE + 2, padding, folded), _tables(ends, ends, SIDE, (0, 0), outputs)
    steps = folded * sides[0] * sides[1], outputs * ends[0] * ends[1]
    return (samples, outputs, *ends), ((samples, clients, folded // clients, outputs // clients, *steps), *tables)


class Winograd(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, clients: int, padding: tuple, counts: Tensor | None
    ) -> Tensor:
        """Past a client's count, its last result is repeated, and errors are ignored. Zeros could turn into NaN."""
        shape, places = _geometry(x.shape, len(weight), clients, padding)
        ctx.places = counts, *places
        source, out = images.packed(x), images.empty(shape)
        turned = weight.unflatten(0, (clients, -1)).movedim(1, -1).contiguous()
        _forward(out, source, turned, *ctx.places)
        ctx.save_for_backward(source, weight)
        return out if bias is None else out.add_(bias[:, None, None])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        first_order()
        (source, weight), errors, wanted = ctx.saved_tensors, images.packed(grads[0]), ctx.needs_input_grad
        back = images.empty(source.shape).zero_() if wanted[0] else None
        change = images.empty(weight.shape) if wanted[1] else None
        _backward(back, change, errors, source, images.packed(weight), *ctx.places)
        return back, change, errors.sum((0, 2, 3)) if wanted[2] else None, None, None, None


@helper
def _prepare(channels: int, outputs: int, kernels: int) -> tuple:
    """The tiles in a band, and room for their terms on both sides and for two sets of the kernels' terms."""
    size = max(_BAND_FLOATS // (SLOTS * (whole(channels) + whole(outputs))) // 8, 3) * 8
    room, inputs = aligned(SLOTS * (size * (whole(channels) + whole(outputs)) + 2 * kernels))
    results = inputs + 4 * SLOTS * size * whole(channels)
    return size, room, inputs, results, results + 4 * SLOTS * size * whole(outputs)


@routine
def _products(out: int, left: int, right: int, sizes: tuple, turned: bool, adding: bool) -> None:
    """For each term, `out = left @ right`, or `left.T @ right`. A matrix's row is that term of one tile or kernel."""
    height, depth, width = sizes
    wide, left_wide = whole(width), whole(height if turned else depth)
    line = np.arange(max(height, depth, wide))
    rows, left_rows = line * (SLOTS * wide), line * (SLOTS * left_wide)
    starts, inner = (line, left_rows) if turned else (left_rows, line)
    for term in range(TERMS):
        reads = left + 4 * term * left_wide, starts.ctypes.data, inner.ctypes.data
        writes = out + 4 * term * wide, rows.ctypes.data, line.ctypes.data
        band(reads, writes, (right + 4 * term * wide, SLOTS * wide), (height, depth, wide), (adding, 0, 0))
    line[0] = rows[0] = left_rows[0] = 0  # Numba frees an array after its last use by name.


@kernel
def _forward(out: int, x: int, weight: int, counts: int, sizes: tuple, squares: np.ndarray, blocks: np.ndarray) -> None:
    """The weights are clients × channels × taps × outputs."""
    samples, clients, channels, outputs, step, out_step = sizes
    size, room, inputs, results, kernels = _prepare(channels, outputs, channels * whole(outputs))
    taps = (np.arange(9) * outputs).reshape(1, 9)
    for client in range(clients):
        tiles.from_weights(weight + 36 * client * channels * outputs, 9 * outputs, taps, outputs, kernels, 0, channels)
        real = entry(counts, client) if counts else samples
        for first in range(0, real * len(squares), size):
            count = min(size, real * len(squares) - first)
            tiles.from_inputs(x + 4 * client * channels, step, squares, channels, inputs, first, count)
            _products(results, inputs, kernels, (count, channels, outputs), np.bool_(False), np.bool_(False))
            tiles.to_outputs(out + 4 * client * outputs, out_step, blocks, outputs, results, first, count)
        for pixel in range(real * out_step + client * outputs, samples * out_step, clients * outputs):
            for lane in range(0, outputs, LANES):
                before = load(zeros(LANES), at(out, pixel + lane - out_step), outputs - lane)
                store(at(out, pixel + lane), before, outputs - lane)
    room[0] = 0


@kernel
def _backward(
    back: int,
    change: int,
    errors: int,
    x: int,
    weight: int,
    counts: int,
    sizes: tuple,
    squares: np.ndarray,
    blocks: np.ndarray,
) -> None:
    """The weights and their gradient are clients × outputs × taps × channels. Either result may be null."""
    samples, clients, channels, outputs, step, out_step = sizes
    size, room, inputs, results, kernels = _prepare(channels, outputs, outputs * whole(channels))
    taps, sums = (np.arange(9) * channels).reshape(1, 9), kernels + 4 * SLOTS * outputs * whole(channels)
    for client in range(clients):
        own = 36 * client * channels * outputs
        tiles.from_weights(weight + own, 9 * channels, taps, channels, kernels, 0, outputs if back else 0)
        real = entry(counts, client) if counts else samples
        for first in range(0, real * len(squares), size):
            count = min(size, real * len(squares) - first)
            tiles.from_outputs(errors + 4 * client * outputs, out_step, blocks, outputs, results, first, count)
            if change:
                tiles.from_inputs(x + 4 * client * channels, step, squares, channels, inputs, first, count)
                _products(sums, results, inputs, (outputs, count, channels), np.bool_(True), first > 0)
            if back:
                _products(inputs, results, kernels, (count, outputs, channels), np.bool_(False), np.bool_(False))
                tiles.onto_inputs(back + 4 * client * channels, step, squares, channels, inputs, first, count)
        tiles.to_weights(change + own, 9 * channels, taps, channels, sums, 0, outputs if change else 0)
    room[0] = 0
