"""These kernels multiply and copy stacks of matrices whose entries may lie anywhere in a tensor.

A kernel takes each stack as a tensor followed by the tables of its `Grid`.
"""

import functools

import numpy as np
from torch import Tensor

from fedray.accel.kernels import dots
from fedray.accel.kernels.compiling import inlined, kernel
from fedray.accel.kernels.panels import (
    BLOCK_ROWS,
    PANEL_WIDTH,
    Matrix,
    Panels,
    Sizes,
    Writing,
    multiply_panels,
    pack,
    submatrix,
)
from fedray.accel.kernels.simd import (
    FLOAT_BYTES,
    LANES,
    address_of,
    allocate,
    at,
    keep_alive,
    load,
    round_up,
    store,
    zeros,
)
from fedray.accel.kernels.tables import Grid, offsets

# So much of the right-hand matrices is packed at a time, so that it stays in a core's cache.
_PACKED_DEPTH = 256
_PACKED_WIDTH = 384
_PACKED_FLOATS = 2**16
# Clients' channels share cache lines, so their matrices take turns on each band of this many rows.
_PRODUCT_BAND_ROWS = 64
_COPY_BAND_ROWS = 1024


@functools.lru_cache(512)
def _grid(shape: tuple[int, ...], strides: tuple[int, ...], as_one_matrix: bool) -> Grid:
    """Return the grid of a stack of matrices, or of the one tall matrix that has all their rows."""
    stack_axes = slice(0) if as_one_matrix else slice(1)
    row_axes = slice(0, 2) if as_one_matrix else slice(1, 2)
    return Grid(*(offsets(shape[axes], strides[axes]) for axes in (stack_axes, row_axes, slice(2, 3))))


def add_product(out: Tensor, left: Tensor, right: Tensor, adding: bool, also: Tensor | None = None) -> None:
    """Add `left @ right + also` to `out`, or overwrite `out` unless `adding`. Each is a stack of matrices."""
    if (*left.shape, right.shape[2]) != (*out.shape[:2], *right.shape[1:]) or out.shape[::2] != right.shape[::2]:
        raise RuntimeError(f"Matrices of shapes {left.shape} and {right.shape} cannot give {out.shape}.")
    right_is_shared = right.stride(0) == 0  # Then one tall product serves the whole stack.
    if also is not None and (right_is_shared or (also.shape, also.stride()[1:]) != (out.shape, out.stride()[1:])):
        raise RuntimeError("A term to add must be laid out as each result is.")
    if also is None and not right_is_shared and dots.is_faster(left, right):
        dots.add_dots(out, left, right, adding)
        return
    out_grid = _grid(out.shape, out.stride(), right_is_shared)
    left_grid = _grid(left.shape, left.stride(), right_is_shared)
    right_grid = _grid(right.shape, right.stride(), False)
    also_step = 0 if also is None else also.stride(0)
    multiply(out, *out_grid, left, *left_grid, right, *right_grid, adding, also, also_step)


@kernel
def multiply(
    out: int,
    out_stack: np.ndarray,
    out_rows: np.ndarray,
    out_columns: np.ndarray,
    left: int,
    left_stack: np.ndarray,
    left_rows: np.ndarray,
    left_columns: np.ndarray,
    right: int,
    right_stack: np.ndarray,
    right_rows: np.ndarray,
    right_columns: np.ndarray,
    adding: bool,
    also: int,
    also_step: int,
) -> None:
    """Add `left @ right + also` to `out`, or overwrite `out` unless `adding`.

    `also` may be 0. Its matrices lie `also_step` floats apart, and have the rows and columns of `out`.
    """
    if _cost(out_columns, out_rows, left_rows, left_columns) < _cost(out_rows, out_columns, right_columns, right_rows):
        # It is cheaper to compute `out.T = right.T @ left.T`.
        out_rows, out_columns = out_columns, out_rows
        left, right = right, left
        left_stack, right_stack = right_stack, left_stack
        left_rows, right_columns = right_columns, left_rows
        left_columns, right_rows = right_rows, left_columns
    height = len(out_rows)
    depth = len(left_columns)
    width = len(out_columns)
    consecutive_columns = _is_consecutive(right_columns)
    consecutive_rows = _is_consecutive(right_rows)

    # The memory holds one block for staging, and then a packed part of each matrix in a group.
    part_floats = min(depth, _PACKED_DEPTH) * round_up(min(width, _PACKED_WIDTH))
    group_size = min(len(out_stack), max(1, _PACKED_FLOATS // part_floats))
    memory, start = allocate(BLOCK_ROWS * PANEL_WIDTH + group_size * part_floats)
    staging = 0 if _is_consecutive(out_columns) else start
    packed = start + FLOAT_BYTES * BLOCK_ROWS * PANEL_WIDTH

    for first_matrix in range(0, len(out_stack), group_size):
        group = range(first_matrix, min(first_matrix + group_size, len(out_stack)))
        for column in range(0, width, _PACKED_WIDTH):
            part_width = min(_PACKED_WIDTH, width - column)
            for inner in range(0, depth, _PACKED_DEPTH):
                part_depth = min(_PACKED_DEPTH, depth - inner)
                for matrix in group:
                    part = packed + FLOAT_BYTES * part_floats * (matrix - first_matrix)
                    source = submatrix(_matrix(right, right_stack[matrix], right_rows, right_columns), inner, column)
                    pack(part, source, part_depth, part_width, consecutive_columns, consecutive_rows)
                for row in range(0, height, _PRODUCT_BAND_ROWS):
                    for matrix in group:
                        addend_distance = 0
                        if also and inner == 0:
                            addend_distance = also - out + FLOAT_BYTES * (matrix * also_step - out_stack[matrix])
                        multiply_panels(
                            submatrix(_matrix(out, out_stack[matrix], out_rows, out_columns), row, column),
                            submatrix(_matrix(left, left_stack[matrix], left_rows, left_columns), row, inner),
                            Panels(packed + FLOAT_BYTES * part_floats * (matrix - first_matrix), 0),
                            Sizes(min(_PRODUCT_BAND_ROWS, height - row), part_depth, part_width),
                            Writing(adding or inner > 0, staging, addend_distance),
                        )
    keep_alive(memory)


@inlined
def _matrix(tensor: int, offset: int, rows: np.ndarray, columns: np.ndarray) -> Matrix:
    return Matrix(tensor + FLOAT_BYTES * offset, address_of(rows), address_of(columns))


@inlined
def _is_consecutive(table: np.ndarray) -> bool:
    for index in range(len(table)):  # noqa: SIM110 (Numba cannot compile `all` on a generator)
        if table[index] != table[0] + index:
            return False
    return True


@inlined
def _cost(out_rows: np.ndarray, out_columns: np.ndarray, right_columns: np.ndarray, right_rows: np.ndarray) -> float:
    """Estimate the cycles of one product. Entries that are not neighbours in memory are moved one at a time."""
    depth = len(right_rows)
    rows_in_whole_blocks = -(-len(out_rows) // BLOCK_ROWS) * BLOCK_ROWS
    vectors_in_a_row = -(-len(out_columns) // LANES)
    multiplying = rows_in_whole_blocks * vectors_in_a_row * depth / 2
    if _is_consecutive(right_columns):
        packing_an_entry = 1 / LANES
    elif depth >= LANES and _is_consecutive(right_rows):
        packing_an_entry = 0.4
    else:
        packing_an_entry = 1.5
    writing_an_entry = 0 if _is_consecutive(out_columns) else 2
    passes = -(-depth // _PACKED_DEPTH)
    return multiplying + len(out_columns) * (depth * packing_an_entry + len(out_rows) * passes * writing_an_entry)


@kernel
def copy_rows(
    out: int,
    out_stack: np.ndarray,
    out_rows: np.ndarray,
    source: int,
    source_stack: np.ndarray,
    source_rows: np.ndarray,
    width: int,
) -> None:
    """Copy a stack of matrices whose rows are `width` neighbouring floats on both sides."""
    zero = zeros(LANES)
    for first_row in range(0, len(source_rows), _COPY_BAND_ROWS):
        for matrix in range(len(source_stack)):
            for column in range(0, width, LANES):
                out_start = out + FLOAT_BYTES * (out_stack[matrix] + column)
                source_start = source + FLOAT_BYTES * (source_stack[matrix] + column)
                for row in range(first_row, min(first_row + _COPY_BAND_ROWS, len(source_rows))):
                    index = np.uintp(row)  # Numba would test a signed index for being negative.
                    values = load(zero, at(source_start, source_rows[index]), width - column)
                    store(at(out_start, out_rows[index]), values, width - column)
