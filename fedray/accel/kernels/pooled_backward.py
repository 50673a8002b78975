"""This is the backward pass of a thin convolution whose output is max-pooled.

Only the argmax of each window has a gradient, so the pass visits only the patches of those pixels. It reads a patch in
chunks, each of which is at most one vector of neighbouring floats.
"""

from typing import NamedTuple

import numpy as np

from fedray.accel.kernels.compiling import inlined, kernel
from fedray.accel.kernels.simd import (
    FLOAT_BYTES,
    LANES,
    OFFSET_BYTES,
    address_of,
    at,
    entry,
    fma,
    full,
    keep_alive,
    load,
    store,
    zeros,
)

_CHUNKS_AT_A_TIME = 5
_WINDOWS_AT_A_TIME = 256
# The table of chunks has these columns.
_PATCH_OFFSET, _WEIGHT_OFFSET, _LENGTH = range(3)
_CHUNK_COLUMNS = 3


class _Maxima(NamedTuple):
    """These are the maxima of one output channel that have a gradient. The first two fields are addresses."""

    patches: int
    gradients: int
    length: int


def chunks_of_patch(patch: np.ndarray, row_size: int) -> np.ndarray:
    """Return the table of chunks for a patch with these offsets, whose rows are `row_size` neighbouring floats."""
    chunks = [
        (patch[row + column], row + column, min(LANES, row_size - column))
        for row in range(0, len(patch), row_size)
        for column in range(0, row_size, LANES)
    ]
    empty_chunks = [(0, 0, 0)] * (-len(chunks) % _CHUNKS_AT_A_TIME)
    return np.array(chunks + empty_chunks)


@kernel
def backward_through_argmax(
    padded: int,
    grad_padded: int,
    matrix: int,
    grad_matrix: int,
    grad_pooled: int,
    argmax: int,
    sizes: tuple,
    corners: np.ndarray,
    argmax_offsets: np.ndarray,
    chunks: np.ndarray,
    biased: bool,
) -> None:
    """Add each maximum's gradient times its patch to `grad_matrix`, and times its weights to `grad_padded`.

    `grad_padded` may be 0. `corners` leads from a sample of the padded input to the first patch of each window, and
    `argmax_offsets` from there to the patch of an argmax. An argmax of 0 means that the ReLU let nothing through.
    """
    samples, clients, outputs, sample_size, weights_per_output = sizes
    folded_outputs = clients * outputs
    samples_at_a_time = max(1, _WINDOWS_AT_A_TIME // len(corners))
    pooled_offsets = np.empty(samples_at_a_time * len(corners), np.intp)
    corner_offsets = np.empty_like(pooled_offsets)
    patches = np.empty_like(pooled_offsets)
    gradients = np.empty(len(patches), np.float32)
    for first_sample in range(0, samples, samples_at_a_time):
        # List the windows of these samples. The samples take turns, so that one store does not overlap the last.
        windows = 0
        for window in range(len(corners)):
            for sample in range(first_sample, min(first_sample + samples_at_a_time, samples)):
                pooled_offsets[windows] = (sample * len(corners) + window) * folded_outputs
                corner_offsets[windows] = sample * sample_size + corners[window]
                windows += 1

        for channel in range(folded_outputs):
            # List the maxima that have a gradient. Writing every one and counting only some avoids a branch.
            count = 0
            for index in range(windows):
                tap = np.uintp(np.intp(at(argmax + FLOAT_BYTES * channel, pooled_offsets[index])[0]))
                patches[np.uintp(count)] = corner_offsets[index] + argmax_offsets[tap]
                gradients[np.uintp(count)] = at(grad_pooled + FLOAT_BYTES * channel, pooled_offsets[index])[0]
                count += 1 if tap else 0
            maxima = _Maxima(address_of(patches), address_of(gradients), count)

            client_bytes = FLOAT_BYTES * (channel // outputs) * samples * sample_size
            row_bytes = FLOAT_BYTES * channel * weights_per_output
            for chunk in range(0, len(chunks), _CHUNKS_AT_A_TIME):
                next_chunks = address_of(chunks) + OFFSET_BYTES * _CHUNK_COLUMNS * chunk
                grad_bias = _add_weight_gradient(grad_matrix + row_bytes, padded + client_bytes, next_chunks, maxima)
            if biased:
                at(grad_matrix + row_bytes, weights_per_output - 1)[0] += grad_bias
            if grad_padded:
                for chunk in range(len(chunks)):
                    _add_input_gradient(
                        grad_padded + client_bytes, matrix + row_bytes, address_of(chunks), chunk, maxima
                    )
    keep_alive(patches)
    keep_alive(gradients)


@inlined
def _cell(chunks: int, chunk: int, column: int) -> int:
    return entry(chunks, _CHUNK_COLUMNS * chunk + column)


@inlined
def _add_weight_gradient(grad_weights: int, padded: int, chunks: int, maxima: _Maxima) -> np.float32:
    """Add to five chunks of one output channel's gradient, and return the sum of the maxima's gradients.

    The chunks are spelt out so that their sums stay in registers.
    """
    zero = zeros(LANES)
    offset0, length0 = _cell(chunks, 0, _PATCH_OFFSET), _cell(chunks, 0, _LENGTH)
    offset1, length1 = _cell(chunks, 1, _PATCH_OFFSET), _cell(chunks, 1, _LENGTH)
    offset2, length2 = _cell(chunks, 2, _PATCH_OFFSET), _cell(chunks, 2, _LENGTH)
    offset3, length3 = _cell(chunks, 3, _PATCH_OFFSET), _cell(chunks, 3, _LENGTH)
    offset4, length4 = _cell(chunks, 4, _PATCH_OFFSET), _cell(chunks, 4, _LENGTH)
    sum0 = sum1 = sum2 = sum3 = sum4 = zero
    total = np.float32(0)
    for index in range(maxima.length):
        total += at(maxima.gradients, index)[0]
        gradient = full(zero, at(maxima.gradients, index)[0])
        patch = padded + FLOAT_BYTES * entry(maxima.patches, index)
        sum0 = fma(load(zero, at(patch, offset0), length0), gradient, sum0)
        sum1 = fma(load(zero, at(patch, offset1), length1), gradient, sum1)
        sum2 = fma(load(zero, at(patch, offset2), length2), gradient, sum2)
        sum3 = fma(load(zero, at(patch, offset3), length3), gradient, sum3)
        sum4 = fma(load(zero, at(patch, offset4), length4), gradient, sum4)
    sums = (sum0, sum1, sum2, sum3, sum4)
    for chunk in range(_CHUNKS_AT_A_TIME):
        target = at(grad_weights, _cell(chunks, chunk, _WEIGHT_OFFSET))
        length = _cell(chunks, chunk, _LENGTH)
        store(target, load(zero, target, length) + sums[chunk], length)
    return total


@inlined
def _add_input_gradient(grad_padded: int, weights: int, chunks: int, chunk: int, maxima: _Maxima) -> None:
    """Add one chunk of an output channel's weights, times each maximum's gradient, to that maximum's patch."""
    length = _cell(chunks, chunk, _LENGTH)
    if length == 0:
        return
    zero = zeros(LANES)
    start = grad_padded + FLOAT_BYTES * _cell(chunks, chunk, _PATCH_OFFSET)
    chunk_weights = load(zero, at(weights, _cell(chunks, chunk, _WEIGHT_OFFSET)), length)
    for index in range(maxima.length):
        target = at(start, entry(maxima.patches, index))
        gradient = full(zero, at(maxima.gradients, index)[0])
        store(target, fma(chunk_weights, gradient, load(zero, target, length)), length)
