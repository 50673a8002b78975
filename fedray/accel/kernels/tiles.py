"""These are the transforms of Winograd's minimal filtering, F(4×4, 3×3) (Lavin and Gray, 2016).

A tile of 6×6 inputs and a 3×3 kernel are each transformed into 36 terms. The 36 products of those terms give a tile of
4×4 outputs, for which a plain convolution takes 144 products.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fedray.accel.kernels.compiling import inlined
from fedray.accel.kernels.simd import LANES, OFFSET_BYTES, at, emit_entry, emit_load, emit_store, round_up

KERNEL_SIDE = 3
OUTPUT_SIDE = 4
INPUT_SIDE = OUTPUT_SIDE + KERNEL_SIDE - 1
TERMS = INPUT_SIDE**2
SLOTS = TERMS + 1
"""A tile's terms lie one after another, each in a slot with all its channels.

One spare slot keeps tiles from competing for the same cache lines. It also stands in for pixels outside the image.
"""

# The transforms interpolate at these points and at infinity. Of the symmetric choices, this one rounds least.
_POINTS = np.array([0, 0.5**0.5, -(0.5**0.5), 2**0.5, -(2**0.5)])
_OTHER_POINTS = [np.delete(_POINTS, index) for index in range(len(_POINTS))]
_SCALES = np.array([[np.prod(point - others)] for point, others in zip(_POINTS, _OTHER_POINTS)])
# The paper calls these three matrices Bᵀ, A and G.
_INPUT_MATRIX = np.array(
    [np.append(np.poly(roots)[::-1], [0] * (len(_POINTS) - len(roots))) for roots in (*_OTHER_POINTS, _POINTS)]
)
_OUTPUT_MATRIX = np.vstack([np.vander(_POINTS, OUTPUT_SIDE, increasing=True), [0, 0, 0, 1]])
_WEIGHT_MATRIX = np.vstack([np.vander(_POINTS, KERNEL_SIDE, increasing=True) / _SCALES, [0, 0, 1]])


def _emit_transform(builder: Any, matrix: np.ndarray, entries: list[Any]) -> list[Any]:
    """Emit `matrix @ square @ matrix.T`, with no work for the matrix's zeros and ones.

    The entries of the square and of the result are vectors, listed row by row.
    """
    vector = entries[0].type
    flags = ["contract"]  # LLVM may merge a multiplication and an addition.

    def weighted_sum(factors: np.ndarray, values: tuple) -> Any:
        ones_first = sorted(zip(factors.round(12).tolist(), values), key=lambda pair: pair[0] != 1)
        addends = [
            value if factor == 1 else builder.fmul(value, vector([factor] * LANES), flags=flags)
            for factor, value in ones_first
            if factor != 0
        ]
        return functools.reduce(functools.partial(builder.fadd, flags=flags), addends)

    side = matrix.shape[1]
    square = [entries[start : start + side] for start in range(0, len(entries), side)]
    for _ in range(2):  # Each pass gives the transpose of `matrix @ square`.
        square = [[weighted_sum(factors, column) for factors in matrix] for column in zip(*square)]
    return list(itertools.chain(*square))


def _make_transform(matrix: np.ndarray, to_terms: bool, adding: bool = False) -> Callable:
    """Return a compiled function that turns an image's tiles into terms or, by the transposed matrix, terms into tiles.

    With `adding`, the tiles are added to the image.
    """

    @intrinsic
    def transform_one(typing: Any, image: Any, table: Any, count: Any, terms: Any, slot_size: Any) -> Any:
        """Transform one vector of channels of one tile. Only the first `count` lanes are in the image."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            image, table, count, terms, slot_size = args
            integer = count.type
            zero = ir.VectorType(ir.FloatType(), LANES)(None)
            *slots, spare_slot = [builder.gep(terms, [builder.mul(slot_size, integer(slot))]) for slot in range(SLOTS)]

            def pixel(index: int) -> Any:
                offset = emit_entry(builder, table, integer(index))
                is_outside = builder.icmp_signed("<", offset, integer(0))
                return builder.select(is_outside, spare_slot, builder.gep(image, [offset]))

            if to_terms:
                emit_store(builder, spare_slot, zero, integer(LANES))
                tile = [emit_load(builder, zero, pixel(index), count) for index in range(matrix.shape[1] ** 2)]
                for slot, values in zip(slots, _emit_transform(builder, matrix, tile)):
                    emit_store(builder, slot, values, integer(LANES))
            else:
                tile_terms = [emit_load(builder, zero, slot, integer(LANES)) for slot in slots]
                for index, values in enumerate(_emit_transform(builder, matrix.T, tile_terms)):
                    target = pixel(index)
                    total = builder.fadd(values, emit_load(builder, zero, target, count)) if adding else values
                    emit_store(builder, target, total, count)

        return types.none(image, types.intp, types.intp, terms, types.intp), emit

    @inlined
    def transform(
        image: int, sample_step: int, tables: np.ndarray, channels: int, terms: int, first_tile: int, tile_count: int
    ) -> None:
        """Transform some tiles, which are numbered through all the samples.

        Each sample has a tile for each row of `tables`. A row holds its pixels' offsets, or −1 outside the image.
        """
        slot_size = round_up(channels)
        for tile in range(tile_count):
            sample, row = divmod(np.uintp(first_tile + tile), np.uintp(len(tables)))
            sample_offset = np.intp(sample) * sample_step
            table = tables.ctypes.data + OFFSET_BYTES * np.intp(row) * tables.shape[1]
            for channel in range(0, channels, LANES):
                tile_terms = at(terms, tile * SLOTS * slot_size + channel)
                transform_one(at(image, sample_offset + channel), table, channels - channel, tile_terms, slot_size)

    return transform


inputs_to_terms = _make_transform(_INPUT_MATRIX, to_terms=True)
add_terms_to_inputs = _make_transform(_INPUT_MATRIX, to_terms=False, adding=True)
outputs_to_terms = _make_transform(_OUTPUT_MATRIX, to_terms=True)
terms_to_outputs = _make_transform(_OUTPUT_MATRIX, to_terms=False)
weights_to_terms = _make_transform(_WEIGHT_MATRIX, to_terms=True)
terms_to_weights = _make_transform(_WEIGHT_MATRIX, to_terms=False)
