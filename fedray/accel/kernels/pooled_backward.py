"""The backward pass of a convolution that is max-pooled. Only each window's winner has an error."""

import numpy as np

from fedray.accel.kernels.simd import LANES, at, entry, full, fused, helper, kernel, load, store, zeros

PIECES = 5
"""Vectors of a patch that are summed at once."""
_MAXIMA_AT_A_TIME = 256


@kernel
def backward_through_argmax(
    padded: int,
    spread: int,
    matrix: int,
    change: int,
    errors: int,
    argmax: int,
    sizes: tuple,
    corners: np.ndarray,
    moves: np.ndarray,
    pieces: np.ndarray,
    biased: bool,
) -> None:
    """Add each winner's patch, times its error, to the weights' gradient; and the weights, times it, to the patch's.

    `moves` leads from a window's corner to a winner. A piece is a vector's place in a patch, in a row, and its length.
    """
    (samples, clients, outputs, size, length), zero = sizes, zeros(LANES)
    channels, block = clients * outputs, max(1, _MAXIMA_AT_A_TIME // len(corners))
    found, values = np.empty(block * len(corners), np.intp), np.empty(block * len(corners), np.float32)
    places, starts = np.empty_like(found), np.empty_like(found)
    for first in range(0, samples, block):
        windows = 0
        for window in range(len(corners)):  # Samples take turns, so that one store does not overlap the last.
            for sample in range(first, min(first + block, samples)):
                places[windows], starts[windows] = (
                    (sample * len(corners) + window) * channels,
                    sample * size + corners[window],
                )
                windows += 1
        for channel in range(channels):
            count = 0
            for index in range(windows):
                argmax_tap = np.uintp(np.intp(at(argmax + 4 * channel, places[index])[0]))
                found[np.uintp(count)] = starts[index] + moves[argmax_tap]
                values[np.uintp(count)] = at(errors + 4 * channel, places[index])[0]
                count += 1 if argmax_tap else 0
            own, row = 4 * (channel // outputs) * samples * size, 4 * channel * length
            winning = (np.intp(found.ctypes.data), np.intp(values.ctypes.data), count)
            for piece in range(0, len(pieces), PIECES):
                total = _gather(padded + own, change + row, pieces.ctypes.data + 24 * piece, winning)
            if biased:
                at(change + row, length - 1)[0] += total
            for piece in range(len(pieces) if spread else 0):
                start, lanes = spread + own + 4 * pieces[piece, 0], pieces[piece, 2]
                weights = load(zero, at(matrix + row, pieces[piece, 1]), lanes)
                for index in range(count if lanes else 0):
                    target = at(start, found[index])
                    store(target, fused(weights, full(zero, values[index]), load(zero, target, lanes)), lanes)


@helper
def _gather(padded: int, row: int, pieces: int, winning: tuple) -> np.float32:
    """Five pieces of one output channel's gradient. Returns the sum of the errors."""
    (found, values, count), zero = winning, zeros(LANES)
    p0, p1, p2, p3, p4 = entry(pieces, 0), entry(pieces, 3), entry(pieces, 6), entry(pieces, 9), entry(pieces, 12)
    n0, n1, n2, n3, n4 = entry(pieces, 2), entry(pieces, 5), entry(pieces, 8), entry(pieces, 11), entry(pieces, 14)
    s0 = s1 = s2 = s3 = s4 = zero
    total = np.float32(0)
    for index in range(count):
        total += at(values, index)[0]
        patch, factor = padded + 4 * entry(found, index), full(zero, at(values, index)[0])
        s0, s1 = fused(load(zero, at(patch, p0), n0), factor, s0), fused(load(zero, at(patch, p1), n1), factor, s1)
        s2, s3 = fused(load(zero, at(patch, p2), n2), factor, s2), fused(load(zero, at(patch, p3), n3), factor, s3)
        s4 = fused(load(zero, at(patch, p4), n4), factor, s4)
    sums = (s0, s1, s2, s3, s4)
    for piece in range(PIECES):
        target, lanes = at(row, entry(pieces, 3 * piece + 1)), entry(pieces, 3 * piece + 2)
        store(target, load(zero, target, lanes) + sums[piece], lanes)
    return total
