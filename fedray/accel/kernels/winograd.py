"""A 3×3 convolution runs by Winograd's method, in about a third of the multiplications. `tiles` has the transforms.

Each client convolves its own channels of a folded image. A band of tiles is transformed into terms, multiplied and
transformed back while it is in a core's cache.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedray.accel.kernels import images, refuse_second_derivative, tiles
from fedray.accel.kernels.compiling import inlined, kernel, not_inlined
from fedray.accel.kernels.panels import BLOCK_ROWS, Matrix, Panels, Sizes, Writing, multiply_panels
from fedray.accel.kernels.simd import (
    FLOAT_BYTES,
    LANES,
    address_of,
    allocate,
    at,
    entry,
    keep_alive,
    load,
    round_up,
    store,
    zeros,
)
from fedray.accel.kernels.tiles import INPUT_SIDE, KERNEL_SIDE, OUTPUT_SIDE, SLOTS, TERMS

_TAPS = KERNEL_SIDE**2
_BAND_FLOATS = 2**16
_LEAST_BLOCKS_IN_BAND = 3
_MANY_TILES = 64
_LEAST_CHANNELS = 12
_LEAST_OUTPUT_SIDE = 6


def is_faster(shape: tuple, weight: tuple, clients: int, padding: tuple) -> bool:
    """Return whether Winograd's method can run this convolution, and is the quicker way to."""
    outputs = weight[0] // clients
    channels = weight[1]
    if weight[2:] != (KERNEL_SIDE, KERNEL_SIDE) or min(padding) < 0:
        return False
    if shape[1] != clients * channels or weight[0] != clients * outputs:
        return False
    out_sides = _output_sides(shape, padding)
    has_many_tiles = shape[0] * math.prod(out_sides) >= _MANY_TILES * OUTPUT_SIDE**2
    tiles_are_mostly_inside = all(
        side >= _LEAST_OUTPUT_SIDE or (side == OUTPUT_SIDE and has_many_tiles) for side in out_sides
    )
    # The weights' terms must stay in a core's cache, unless so many tiles share them that the next cache will do.
    weights_fit = outputs * channels <= (128 if has_many_tiles else 64) ** 2
    # A transform is worth its cost only if enough channels use its result.
    return tiles_are_mostly_inside and weights_fit and min(outputs, channels) >= _LEAST_CHANNELS


def _output_sides(shape: tuple, padding: tuple) -> list[int]:
    return [side + 2 * pad - (KERNEL_SIDE - 1) for side, pad in zip(shape[2:], padding)]


def _tile_tables(
    out_sides: Sequence[int], sides: Sequence[int], tile_side: int, padding: Sequence[int], pixel_step: int
) -> np.ndarray:
    """Return a row for each tile, with the offsets of its pixels in an image of `sides`, or −1 outside the image."""
    rows, columns = (
        np.add.outer(np.arange(0, out_side, OUTPUT_SIDE), np.arange(tile_side)) - pad
        for out_side, pad in zip(out_sides, padding)
    )
    rows = rows[:, None, :, None]
    columns = columns[None, :, None, :]
    inside = (rows >= 0) & (rows < sides[0]) & (columns >= 0) & (columns < sides[1])
    return np.where(inside, (rows * sides[1] + columns) * pixel_step, -1).reshape(-1, tile_side**2)


@functools.lru_cache(512)
def _geometry(shape: tuple, folded_outputs: int, clients: int, padding: tuple) -> tuple[tuple[int, ...], tuple]:
    """Return the output's shape, and the last arguments of both kernels: the sizes and the tables of the tiles."""
    samples, folded_channels, *sides = shape
    out_sides = _output_sides(shape, padding)
    input_step = folded_channels * math.prod(sides)
    output_step = folded_outputs * math.prod(out_sides)
    sizes = (samples, clients, folded_channels // clients, folded_outputs // clients, input_step, output_step)
    input_tiles = _tile_tables(out_sides, sides, INPUT_SIDE, padding, folded_channels)
    output_tiles = _tile_tables(out_sides, out_sides, OUTPUT_SIDE, (0, 0), folded_outputs)
    return (samples, folded_outputs, *out_sides), (sizes, input_tiles, output_tiles)


class Winograd(torch.autograd.Function):
    """This is the convolution, with a stride of 1. `counts` gives each client's real samples, or is None if all are.

    Samples past a client's count are padding. They pass no gradient on, and their output repeats that of the last real
    sample, since a later layer could turn zeros into NaN.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, clients: int, padding: tuple, counts: Tensor | None
    ) -> Tensor:
        output_shape, geometry = _geometry(x.shape, len(weight), clients, padding)
        x = images.channels_last(x)
        out = images.empty(output_shape)
        outputs_last = weight.unflatten(0, (clients, -1)).movedim(1, -1).contiguous()
        _forward(out, x, outputs_last, counts, *geometry)
        ctx.state = counts, geometry
        ctx.save_for_backward(x, weight)
        return out if bias is None else out.add_(bias[:, None, None])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        x, weight = ctx.saved_tensors
        counts, geometry = ctx.state
        needs_grad = ctx.needs_input_grad
        grad_output = images.channels_last(grads[0])
        grad_input = images.empty(x.shape).zero_() if needs_grad[0] else None
        grad_weight = images.empty(weight.shape) if needs_grad[1] else None
        _backward(grad_input, grad_weight, grad_output, x, images.channels_last(weight), counts, *geometry)
        grad_bias = grad_output.sum((0, 2, 3)) if needs_grad[2] else None
        return grad_input, grad_weight, grad_bias, None, None, None


class _Terms(NamedTuple):
    """These are the addresses of the terms of one band of tiles, and of one client's weights."""

    inputs: int
    outputs: int
    weights: int
    grad_weights: int


@inlined
def _tiles_in_band(channels: int, outputs: int) -> int:
    tile_floats = SLOTS * (round_up(channels) + round_up(outputs))
    return max(_BAND_FLOATS // tile_floats // BLOCK_ROWS, _LEAST_BLOCKS_IN_BAND) * BLOCK_ROWS


@inlined
def _allocate_terms(band: int, channels: int, outputs: int, weight_slot_size: int) -> tuple[np.ndarray, _Terms]:
    """Return memory for all the terms and their addresses in it, as `allocate` does."""
    input_floats = SLOTS * band * round_up(channels)
    output_floats = SLOTS * band * round_up(outputs)
    weight_floats = SLOTS * weight_slot_size
    memory, input_terms = allocate(input_floats + output_floats + 2 * weight_floats)
    output_terms = input_terms + FLOAT_BYTES * input_floats
    weight_terms = output_terms + FLOAT_BYTES * output_floats
    return memory, _Terms(input_terms, output_terms, weight_terms, weight_terms + FLOAT_BYTES * weight_floats)


@not_inlined
def _multiply_terms(out: int, left: int, right: int, sizes: Sizes, transpose_left: bool, adding: bool) -> None:
    """Compute `left @ right`, or `left.T @ right`, for each of the 36 terms.

    A row of a matrix holds that term of one tile or one kernel, for all its channels.
    """
    slot_size = round_up(sizes.width)
    left_slot_size = round_up(sizes.height if transpose_left else sizes.depth)
    neighbours = np.arange(max(sizes.height, sizes.depth, slot_size))
    out_tiles = neighbours * (SLOTS * slot_size)
    left_tiles = neighbours * (SLOTS * left_slot_size)
    left_rows = address_of(neighbours if transpose_left else left_tiles)
    left_columns = address_of(left_tiles if transpose_left else neighbours)
    for term in range(TERMS):
        multiply_panels(
            Matrix(out + FLOAT_BYTES * term * slot_size, address_of(out_tiles), address_of(neighbours)),
            Matrix(left + FLOAT_BYTES * term * left_slot_size, left_rows, left_columns),
            Panels(right + FLOAT_BYTES * term * slot_size, SLOTS * slot_size),
            Sizes(sizes.height, sizes.depth, slot_size),
            Writing(adding, 0, 0),
        )
    keep_alive(neighbours)
    keep_alive(out_tiles)
    keep_alive(left_tiles)


@kernel
def _forward(
    out: int, x: int, weight: int, counts: int, sizes: tuple, input_tiles: np.ndarray, output_tiles: np.ndarray
) -> None:
    """Write the output. The weights are clients × channels × taps × outputs."""
    samples, clients, channels, outputs, input_step, output_step = sizes
    band = _tiles_in_band(channels, outputs)
    memory, terms = _allocate_terms(band, channels, outputs, channels * round_up(outputs))
    # The weights of each input channel are transformed as a sample that has one tile.
    weight_tiles = (np.arange(_TAPS) * outputs).reshape(1, _TAPS)
    for client in range(clients):
        client_x = x + FLOAT_BYTES * client * channels
        client_out = out + FLOAT_BYTES * client * outputs
        client_weight = weight + FLOAT_BYTES * client * channels * _TAPS * outputs
        real_samples = entry(counts, client) if counts else samples
        real_tiles = real_samples * len(input_tiles)
        tiles.weights_to_terms(client_weight, _TAPS * outputs, weight_tiles, outputs, terms.weights, 0, channels)
        for first in range(0, real_tiles, band):
            count = min(band, real_tiles - first)
            tiles.inputs_to_terms(client_x, input_step, input_tiles, channels, terms.inputs, first, count)
            product = Sizes(count, channels, outputs)
            _multiply_terms(terms.outputs, terms.inputs, terms.weights, product, np.bool_(False), np.bool_(False))
            tiles.terms_to_outputs(client_out, output_step, output_tiles, outputs, terms.outputs, first, count)

        # Each sample of padding repeats the sample before it.
        for pixel in range(real_samples * output_step, samples * output_step, clients * outputs):
            for channel in range(0, outputs, LANES):
                previous = load(zeros(LANES), at(client_out, pixel + channel - output_step), outputs - channel)
                store(at(client_out, pixel + channel), previous, outputs - channel)
    keep_alive(memory)


@kernel
def _backward(
    grad_input: int,
    grad_weight: int,
    grad_output: int,
    x: int,
    weight: int,
    counts: int,
    sizes: tuple,
    input_tiles: np.ndarray,
    output_tiles: np.ndarray,
) -> None:
    """Add to `grad_input` and write `grad_weight`, either of which may be 0.

    The weights and their gradient are clients × outputs × taps × channels.
    """
    samples, clients, channels, outputs, input_step, output_step = sizes
    band = _tiles_in_band(channels, outputs)
    memory, terms = _allocate_terms(band, channels, outputs, outputs * round_up(channels))
    # The weights of each output channel are transformed as a sample that has one tile.
    weight_tiles = (np.arange(_TAPS) * channels).reshape(1, _TAPS)
    weight_step = _TAPS * channels
    for client in range(clients):
        input_bytes = FLOAT_BYTES * client * channels
        weight_bytes = FLOAT_BYTES * client * outputs * weight_step
        client_grad_output = grad_output + FLOAT_BYTES * client * outputs
        real_samples = entry(counts, client) if counts else samples
        real_tiles = real_samples * len(input_tiles)
        if grad_input:
            tiles.weights_to_terms(
                weight + weight_bytes, weight_step, weight_tiles, channels, terms.weights, 0, outputs
            )
        for first in range(0, real_tiles, band):
            count = min(band, real_tiles - first)
            tiles.outputs_to_terms(client_grad_output, output_step, output_tiles, outputs, terms.outputs, first, count)
            if grad_weight:
                tiles.inputs_to_terms(x + input_bytes, input_step, input_tiles, channels, terms.inputs, first, count)
                product = Sizes(outputs, count, channels)
                _multiply_terms(terms.grad_weights, terms.outputs, terms.inputs, product, np.bool_(True), first > 0)
            if grad_input:  # The terms of the input's gradient overwrite those of the input.
                product = Sizes(count, outputs, channels)
                _multiply_terms(terms.inputs, terms.outputs, terms.weights, product, np.bool_(False), np.bool_(False))
                target = grad_input + input_bytes
                tiles.add_terms_to_inputs(target, input_step, input_tiles, channels, terms.inputs, first, count)
        if grad_weight:
            target = grad_weight + weight_bytes
            tiles.terms_to_weights(target, weight_step, weight_tiles, channels, terms.grad_weights, 0, outputs)
    keep_alive(memory)
