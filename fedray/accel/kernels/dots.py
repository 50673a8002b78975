"""A few rows times a transposed matrix, as dot products: a small batch through each client's own linear layer.

So few rows would not fill a vector, nor repay turning the matrix. Here the vectors run along both sides' rows.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from fedray.accel.kernels.simd import LANES, at, emit_fused, emit_load, emit_prefetch, emit_store, kernel

_MOST_ROWS, _LEAST_DEPTH, _COLUMNS = 20, 64, LANES // 2


def pays(left: Tensor, right: Tensor) -> bool:
    along = left.stride(2) == right.stride(1) == 1
    return along and left.shape[1] <= _MOST_ROWS and left.shape[2] >= _LEAST_DEPTH and right.shape[2] >= _COLUMNS


def add_dots(out: Tensor, left: Tensor, right: Tensor, adding: bool) -> None:
    """`out += left @ right`, or `=`, for a stack of each."""
    _dots(out, left, right, (*left.shape, right.shape[2]), out.stride(), left.stride()[:2], right.stride()[::2], adding)


@kernel
def _dots(
    out: int, left: int, right: int, sizes: tuple, out_steps: tuple, left_steps: tuple, right_steps: tuple, adding: bool
) -> None:
    (matrices, height, depth, width), apart, sums = sizes, right_steps[1], np.empty((2, _COLUMNS), np.float32)
    for matrix in range(matrices):
        for column in range(0, width, _COLUMNS):
            first = min(column, width - _COLUMNS)  # The last tile overlaps the one before.
            columns = right + 4 * (matrix * right_steps[0] + first * apart)
            for row in range(0, height, 2):
                upper, rows = left + 4 * (matrix * left_steps[0] + row * left_steps[1]), min(2, height - row)
                pair, coming = (at(upper, 0), at(upper, (rows - 1) * left_steps[1])), (_COLUMNS + row) * apart
                _tile(at(sums.ctypes.data, 0), *pair, at(columns, 0), apart, depth, at(columns, coming))
                for down in range(rows):
                    start = out + 4 * (matrix * out_steps[0] + (row + down) * out_steps[1])
                    for across in range(column - first, _COLUMNS):
                        place = at(start, (first + across) * out_steps[2])
                        place[0] = sums[down, across] + (place[0] if adding else np.float32(0))


@intrinsic
def _tile(typing: Any, out: Any, upper: Any, lower: Any, right: Any, apart: Any, depth: Any, coming: Any) -> Any:
    """Two rows times half a vector's count of columns. Meanwhile it asks for two columns from `coming` on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        out, upper, lower, right, apart, depth, coming = args
        number, zero = depth.type, ir.VectorType(ir.FloatType(), LANES)(None)
        columns = [builder.gep(right, [builder.mul(apart, number(index))]) for index in range(_COLUMNS)]
        totals = [cgutils.alloca_once_value(builder, zero) for _ in range(LANES)]
        with cgutils.for_range_slice(builder, number(0), depth, number(LANES)) as (step, _):
            count = builder.sub(depth, step)
            a, b, *rest = (emit_load(builder, zero, builder.gep(p, [step]), count) for p in (upper, lower, *columns))
            for total, factors in zip(totals, [(row, column) for row in (a, b) for column in rest]):
                builder.store(emit_fused(builder, *factors, builder.load(total)), total)
            for offset in (step, builder.add(step, apart)):
                emit_prefetch(builder, builder.gep(coming, [offset]))
        sums = [builder.load(total) for total in totals]
        halves = [ir.VectorType(ir.IntType(32), LANES)(list(range(first, 2 * LANES, 2))) for first in (0, 1)]
        while len(sums) > 1:  # Neighbouring lanes are added, until each sum has one.
            pairs = zip(sums[::2], sums[1::2])
            sums = [builder.fadd(*(builder.shuffle_vector(*pair, half) for half in halves)) for pair in pairs]
        emit_store(builder, out, sums[0], number(LANES))

    return types.none(out, upper, lower, right, types.intp, types.intp, coming), emit
