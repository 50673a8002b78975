"""These are the inner loops of a matrix product, which several kernels share.

The right-hand matrix is read in panels of `PANEL_WIDTH` columns. `BLOCK_ROWS` rows of the left-hand matrix times one
panel make a block of the result, which is summed in registers.
"""

from typing import Any, NamedTuple

import numpy as np

from fedray.accel.kernels.compiling import inlined
from fedray.accel.kernels.simd import (
    FLOAT_BYTES,
    LANES,
    OFFSET_BYTES,
    at,
    entry,
    fma,
    full,
    load,
    prefetch,
    store,
    transpose,
    zeros,
)

BLOCK_ROWS = 8
PANEL_WIDTH = 32 if LANES == 16 else LANES
"""AVX-512 has enough registers for two vectors in each row of a block."""


class Matrix(NamedTuple):
    """Entry (i, j) lies `rows[i] + columns[j]` floats past the address. The tables are given by their addresses."""

    address: int
    rows: int
    columns: int


class Panels(NamedTuple):
    """This is a right-hand matrix whose rows can be read as whole vectors."""

    address: int
    row_step: int
    """The rows of a row-major matrix lie so many floats apart. It is 0 for a matrix that `pack` has written."""


class Sizes(NamedTuple):
    """A matrix of height × depth is multiplied by one of depth × width."""

    height: int
    depth: int
    width: int


class Writing(NamedTuple):
    """This says how a product is written to its result."""

    adding: bool
    """If this is set, the product is added to what the result holds."""
    staging: int
    """This is the address of memory for one block if the result's columns are not neighbours, and otherwise 0."""
    addend_distance: int
    """One more matrix to add lies so many bytes past the result, with the same tables. It is 0 if there is none."""


@inlined
def submatrix(matrix: Matrix, row: int, column: int) -> Matrix:
    """Return the part of a matrix that begins at this row and column."""
    return Matrix(matrix.address, matrix.rows + OFFSET_BYTES * row, matrix.columns + OFFSET_BYTES * column)


@inlined
def _prefetch_distance(rows: int, height: int) -> int:
    """Guess the offset to the next block of rows. The processor does not foresee it when it visits rows in turn."""
    return BLOCK_ROWS * (entry(rows, min(1, height - 1)) - entry(rows, 0))


@inlined
def pack(
    packed: int, source: Matrix, height: int, width: int, consecutive_columns: bool, consecutive_rows: bool
) -> None:
    """Copy a matrix into panels, one after another. The last is filled up with numbers that reach no result."""
    if not consecutive_columns and height >= LANES and consecutive_rows:
        _pack_by_transposing(packed, source, height, width)
    else:
        _pack_by_rows(packed, source, height, width, consecutive_columns)


@inlined
def _packed_offset(row: int, column: int, height: int, width: int) -> tuple[int, int]:
    """Return the offset of an entry in a packed matrix, and the width of its panel. The last may be one vector wide."""
    first_column = column // PANEL_WIDTH * PANEL_WIDTH
    panel_width = PANEL_WIDTH if width - first_column > LANES else LANES
    return height * first_column + row * panel_width + column - first_column, panel_width


@inlined
def _pack_by_transposing(packed: int, source: Matrix, height: int, width: int) -> None:
    for column in range(0, width, LANES):
        columns = source.columns + OFFSET_BYTES * column
        for next_row in range(0, height, LANES):
            row = min(next_row, height - LANES)  # The last square overlaps the one before.
            offset, panel_width = _packed_offset(row, column, height, width)
            square = at(source.address, entry(source.rows, row))
            transpose(at(packed, offset), panel_width, square, columns, width - column)


@inlined
def _pack_by_rows(packed: int, source: Matrix, height: int, width: int, consecutive_columns: bool) -> None:
    zero = zeros(LANES)
    ahead = _prefetch_distance(source.rows, height)
    for first_row in range(0, height, BLOCK_ROWS):
        for column in range(0, width, LANES):
            count = min(LANES, width - column)
            for row in range(first_row, min(first_row + BLOCK_ROWS, height)):
                offset, _ = _packed_offset(row, column, height, width)
                target = at(packed, offset)
                source_row = source.address + FLOAT_BYTES * entry(source.rows, row)
                prefetch(at(source_row, entry(source.columns, column) + ahead))
                if consecutive_columns:
                    store(target, load(zero, at(source_row, entry(source.columns, column)), count), LANES)
                else:
                    store(target, zero, LANES)
                    for lane in range(count):
                        target[lane] = at(source_row, entry(source.columns, column + lane))[0]


@inlined
def multiply_panels(out: Matrix, left: Matrix, right: Panels, sizes: Sizes, writing: Writing) -> None:
    """Write `left @ right` to `out`, block by block."""
    for row in range(0, sizes.height, BLOCK_ROWS):
        for column in range(0, sizes.width, PANEL_WIDTH):
            left_rows = submatrix(left, row, 0)
            out_block = submatrix(out, row, column)
            panel = right.address + FLOAT_BYTES * column * (1 if right.row_step else sizes.depth)
            block = Sizes(min(BLOCK_ROWS, sizes.height - row), sizes.depth, min(PANEL_WIDTH, sizes.width - column))
            if sizes.width - column > LANES:
                _block(zeros(PANEL_WIDTH), out_block, left_rows, panel, right.row_step or PANEL_WIDTH, block, writing)
            else:
                _block(zeros(LANES), out_block, left_rows, panel, right.row_step or LANES, block, writing)


@inlined
def _block(zero: Any, out: Matrix, left: Matrix, panel: int, panel_step: int, sizes: Sizes, writing: Writing) -> None:
    """Multiply eight rows by one panel, which is as wide as the vector `zero`.

    The rows are spelt out so that their sums stay in registers. If there are fewer than eight, the last is read again.
    """
    last = sizes.height - 1
    row0 = at(left.address, entry(left.rows, 0))
    row1 = at(left.address, entry(left.rows, min(1, last)))
    row2 = at(left.address, entry(left.rows, min(2, last)))
    row3 = at(left.address, entry(left.rows, min(3, last)))
    row4 = at(left.address, entry(left.rows, min(4, last)))
    row5 = at(left.address, entry(left.rows, min(5, last)))
    row6 = at(left.address, entry(left.rows, min(6, last)))
    row7 = at(left.address, entry(left.rows, min(7, last)))
    sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = sum6 = sum7 = zero
    for inner in range(sizes.depth):
        column = entry(left.columns, inner)
        panel_row = load(zero, at(panel, inner * panel_step), PANEL_WIDTH)
        sum0 = fma(full(zero, row0[column]), panel_row, sum0)
        sum1 = fma(full(zero, row1[column]), panel_row, sum1)
        sum2 = fma(full(zero, row2[column]), panel_row, sum2)
        sum3 = fma(full(zero, row3[column]), panel_row, sum3)
        sum4 = fma(full(zero, row4[column]), panel_row, sum4)
        sum5 = fma(full(zero, row5[column]), panel_row, sum5)
        sum6 = fma(full(zero, row6[column]), panel_row, sum6)
        sum7 = fma(full(zero, row7[column]), panel_row, sum7)
    sums = (sum0, sum1, sum2, sum3, sum4, sum5, sum6, sum7)
    if writing.staging:
        _write_entries(out, sums, sizes, writing)
    else:
        _write_vectors(zero, out, sums, sizes, writing)


@inlined
def _write_entries(out: Matrix, sums: tuple, sizes: Sizes, writing: Writing) -> None:
    """Write a block one entry at a time, to a result whose columns are not neighbours."""
    for row in range(BLOCK_ROWS):
        store(at(writing.staging, row * PANEL_WIDTH), sums[row], PANEL_WIDTH)
    for column in range(sizes.width):
        start = out.address + FLOAT_BYTES * entry(out.columns, column)
        for row in range(sizes.height):
            target = at(start, entry(out.rows, row))
            product = at(writing.staging, row * PANEL_WIDTH + column)[0]
            target[0] = product + (target[0] if writing.adding else np.float32(0))
            if writing.addend_distance:
                target[0] += at(start + writing.addend_distance, entry(out.rows, row))[0]


@inlined
def _write_vectors(zero: Any, out: Matrix, sums: tuple, sizes: Sizes, writing: Writing) -> None:
    """Write a block one row at a time, and prefetch the block below it."""
    start = out.address + FLOAT_BYTES * entry(out.columns, 0)
    addend = start + writing.addend_distance
    ahead = _prefetch_distance(out.rows, sizes.height)
    for row in range(BLOCK_ROWS):  # A loop of constant length is unrolled, which keeps the sums in registers.
        if row < sizes.height:
            offset = entry(out.rows, row)
            target = at(start, offset)
            prefetch(at(start, offset + ahead))
            if sizes.width > LANES:
                prefetch(at(start, offset + ahead + LANES))
            total = sums[row] + load(zero, target, sizes.width) if writing.adding else sums[row]
            if writing.addend_distance:
                prefetch(at(addend, offset + ahead))
                prefetch(at(addend, offset + ahead + LANES))
                total = total + load(zero, at(addend, offset), sizes.width)
            store(target, total, sizes.width)
