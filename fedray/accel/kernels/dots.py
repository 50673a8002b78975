"""A few rows times a transposed matrix, such as a small batch in a linear layer, are computed as dot products.

So few rows would not fill a vector, nor be worth packing the matrix for. Here the vectors run along the inner axis of
the product, which is contiguous on both sides.
"""

import itertools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from fedray.accel.kernels.compiling import kernel
from fedray.accel.kernels.simd import FLOAT_BYTES, LANES, at, emit_fma, emit_load, emit_prefetch, emit_store

_MOST_ROWS = 20
_LEAST_DEPTH = 64
# The results of one block fill one vector.
_BLOCK_ROWS = 2
_BLOCK_COLUMNS = LANES // _BLOCK_ROWS


def is_faster(left: Tensor, right: Tensor) -> bool:
    """Return whether `add_dots` can multiply these stacks of matrices, and beats the general product on them."""
    return (
        left.stride(2) == right.stride(1) == 1
        and left.shape[1] <= _MOST_ROWS
        and left.shape[2] >= _LEAST_DEPTH
        and right.shape[2] >= _BLOCK_COLUMNS
    )


def add_dots(out: Tensor, left: Tensor, right: Tensor, adding: bool) -> None:
    """Add `left @ right` to `out`, or overwrite `out` unless `adding`. Each is a stack of matrices."""
    _dots(out, left, right, (*left.shape, right.shape[2]), out.stride(), left.stride()[:2], right.stride()[::2], adding)


@kernel
def _dots(
    out: int, left: int, right: int, sizes: tuple, out_steps: tuple, left_steps: tuple, right_steps: tuple, adding: bool
) -> None:
    matrices, height, depth, width = sizes
    out_matrix_step, out_row_step, out_column_step = out_steps
    left_matrix_step, row_step = left_steps
    right_matrix_step, column_step = right_steps
    sums = np.empty((_BLOCK_ROWS, _BLOCK_COLUMNS), np.float32)
    for matrix in range(matrices):
        for column in range(0, width, _BLOCK_COLUMNS):
            first_column = min(column, width - _BLOCK_COLUMNS)  # The last block overlaps the one before.
            columns = right + FLOAT_BYTES * (matrix * right_matrix_step + first_column * column_step)
            for row in range(0, height, _BLOCK_ROWS):
                rows = left + FLOAT_BYTES * (matrix * left_matrix_step + row * row_step)
                row_count = min(_BLOCK_ROWS, height - row)
                upper = at(rows, 0)
                lower = at(rows, (row_count - 1) * row_step)
                upcoming = at(columns, (_BLOCK_COLUMNS + row) * column_step)
                _block(at(sums.ctypes.data, 0), upper, lower, at(columns, 0), column_step, depth, upcoming)
                for down in range(row_count):
                    out_row = out + FLOAT_BYTES * (matrix * out_matrix_step + (row + down) * out_row_step)
                    for across in range(column - first_column, _BLOCK_COLUMNS):
                        target = at(out_row, (first_column + across) * out_column_step)
                        target[0] = sums[down, across] + (target[0] if adding else np.float32(0))


@intrinsic
def _block(
    typing: Any, out: Any, upper: Any, lower: Any, right: Any, column_step: Any, depth: Any, upcoming: Any
) -> Any:
    """Write the dot products of two rows with `_BLOCK_COLUMNS` columns, and prefetch two columns from `upcoming` on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        out, upper, lower, right, column_step, depth, upcoming = args
        integer = depth.type
        zero = ir.VectorType(ir.FloatType(), LANES)(None)
        columns = [builder.gep(right, [builder.mul(column_step, integer(index))]) for index in range(_BLOCK_COLUMNS)]
        totals = [cgutils.alloca_once_value(builder, zero) for _ in range(LANES)]
        with cgutils.for_range_slice(builder, integer(0), depth, integer(LANES)) as (position, _):
            count = builder.sub(depth, position)
            row_values = [emit_load(builder, zero, builder.gep(row, [position]), count) for row in (upper, lower)]
            column_values = [emit_load(builder, zero, builder.gep(column, [position]), count) for column in columns]
            for total, (row, column) in zip(totals, itertools.product(row_values, column_values)):
                builder.store(emit_fma(builder, row, column, builder.load(total)), total)
            for offset in (position, builder.add(position, column_step)):
                emit_prefetch(builder, builder.gep(upcoming, [offset]))

        # Neighbouring lanes are added, until each dot product is one lane of one vector.
        sums = [builder.load(total) for total in totals]
        even, odd = (ir.VectorType(ir.IntType(32), LANES)(list(range(first, 2 * LANES, 2))) for first in (0, 1))
        while len(sums) > 1:
            sums = [
                builder.fadd(builder.shuffle_vector(first, second, even), builder.shuffle_vector(first, second, odd))
                for first, second in zip(sums[::2], sums[1::2])
            ]
        emit_store(builder, out, sums[0], integer(LANES))

    return types.none(out, upper, lower, right, types.intp, types.intp, upcoming), emit
