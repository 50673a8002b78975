"""The transforms of Winograd's minimal filtering, F(4×4, 3×3) (Lavin and Gray, 2016).

A tile of 6×6 inputs and a 3×3 kernel each become 36 terms, whose 36 products give 4×4 outputs in place of 144.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fedray.accel.kernels.simd import LANES, at, emit_load, emit_store, helper, whole

TERMS, SIDE = 36, 4
SLOTS = TERMS + 1
"""A tile's terms lie one after another. The spare slot keeps tiles from competing for the same cache lines."""

# Of the symmetric points, these round least.
_POINTS = np.array([0, 0.5**0.5, -(0.5**0.5), 2**0.5, -(2**0.5)])
_OTHERS = [np.delete(_POINTS, index) for index in range(5)]
_INPUTS = np.array([np.append(np.poly(roots)[::-1], [0] * (5 - len(roots))) for roots in (*_OTHERS, _POINTS)])
_OUTPUTS = np.vstack([np.vander(_POINTS, SIDE, increasing=True), [0, 0, 0, 1]])
_SCALES = np.array([[np.prod(point - others)] for point, others in zip(_POINTS, _OTHERS)])
_WEIGHTS = np.vstack([np.vander(_POINTS, 3, increasing=True) / _SCALES, [0, 0, 1]])


def _mixed(builder: Any, matrix: np.ndarray, square: list[list[Any]]) -> list[Any]:
    """`matrix @ square @ matrix.T`, row by row, with no work for the matrix's zeros and ones."""
    vector, flags = square[0][0].type, ["contract"]

    def weighted(factors: np.ndarray, values: tuple) -> Any:
        pairs = sorted(zip(factors.round(12).tolist(), values), key=lambda pair: pair[0] != 1)
        terms = [v if f == 1 else builder.fmul(v, vector([f] * LANES), flags=flags) for f, v in pairs if f]
        return functools.reduce(functools.partial(builder.fadd, flags=flags), terms)

    for _ in range(2):
        square = [[weighted(factors, column) for factors in matrix] for column in zip(*square)]
    return list(itertools.chain(*square))


def _transform(matrix: np.ndarray, inward: bool, adding: bool = False) -> Callable:
    """From an image's tiles to their terms, or back by the transposed matrix."""

    @intrinsic
    def one(typing: Any, image: Any, table: Any, count: Any, terms: Any, width: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            (image, table, count, terms, width), side = args, matrix.shape[1]
            number, zero = count.type, ir.VectorType(ir.FloatType(), LANES)(None)
            slots = [builder.gep(terms, [builder.mul(width, number(slot))]) for slot in range(SLOTS)]

            def pixel(index: int) -> Any:
                offset = builder.load(builder.gep(builder.inttoptr(table, number.as_pointer()), [number(index)]))
                return builder.select(
                    builder.icmp_signed("<", offset, number(0)), slots[-1], builder.gep(image, [offset])
                )

            if inward:
                emit_store(builder, slots[-1], zero, number(LANES))
                square = [
                    [emit_load(builder, zero, pixel(i * side + j), count) for j in range(side)] for i in range(side)
                ]
                for slot, values in zip(slots, _mixed(builder, matrix, square)):
                    emit_store(builder, slot, values, number(LANES))
                return
            square = [[emit_load(builder, zero, slots[i * 6 + j], number(LANES)) for j in range(6)] for i in range(6)]
            for index, values in enumerate(_mixed(builder, matrix.T, square)):
                place = pixel(index)
                total = builder.fadd(values, emit_load(builder, zero, place, count)) if adding else values
                emit_store(builder, place, total, count)

        return types.none(image, types.intp, types.intp, terms, types.intp), emit

    @helper
    def run(image: int, step: int, tables: np.ndarray, channels: int, terms: int, first: int, count: int) -> None:
        """Each sample lies `step` floats past the last, and has a tile for each table.

        A table holds its pixels' offsets, or −1 outside the image, for which the spare slot stands in.
        """
        width = whole(channels)
        for tile in range(count):
            sample, table = divmod(np.uintp(first + tile), np.uintp(len(tables)))
            start, places = np.intp(sample) * step, tables.ctypes.data + 8 * np.intp(table) * tables.shape[1]
            for lane in range(0, channels, LANES):
                one(at(image, start + lane), places, channels - lane, at(terms, tile * SLOTS * width + lane), width)

    return run


from_inputs, onto_inputs = _transform(_INPUTS, True), _transform(_INPUTS, False, adding=True)
from_outputs, to_outputs = _transform(_OUTPUTS, True), _transform(_OUTPUTS, False)
from_weights, to_weights = _transform(_WEIGHTS, True), _transform(_WEIGHTS, False)
