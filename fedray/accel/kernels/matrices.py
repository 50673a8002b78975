"""Products of stacks of matrices whose entries may lie anywhere in a tensor.

A grid is an address and three tables: entry (i, j) of matrix s is `stack[s] + rows[i] + columns[j]` floats past it.
"""

import functools
from typing import Any

import numpy as np
from torch import Tensor

from fedray.accel.kernels import dots
from fedray.accel.kernels.simd import (
    LANES,
    aligned,
    at,
    entry,
    full,
    fused,
    helper,
    kernel,
    load,
    prefetch,
    store,
    transpose,
    whole,
    zeros,
)

# A tile of 8 rows stays in registers: AVX-512 has enough of them for two vectors a row.
_ROWS, _WIDE = 8, 32 if LANES == 16 else LANES
# The part of the right-hand matrix that is packed at a time, to stay in a core's cache.
_DEPTH, _BREADTH, _PACKED, _BAND = 256, 384, 2**16, 64


@functools.lru_cache(512)
def offsets(counts: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    """The offset of each entry of a strided block, in order."""
    steps = (np.arange(count) * stride for count, stride in zip(counts, strides, strict=True))
    return functools.reduce(np.add.outer, steps, np.zeros(1, np.intp)).ravel()


@functools.lru_cache(512)
def _axes(shape: tuple[int, ...], strides: tuple[int, ...], joined: bool) -> tuple[np.ndarray, ...]:
    cuts = (slice(0), slice(2), slice(2, 3)) if joined else (slice(1), slice(1, 2), slice(2, 3))
    return tuple(offsets(shape[cut], strides[cut]) for cut in cuts)


def add_product(out: Tensor, left: Tensor, right: Tensor, adding: bool, also: Tensor | None = None) -> None:
    """`out += left @ right + also`, or `=`, for a stack of each."""
    if (*left.shape, right.shape[2]) != (*out.shape[:2], *right.shape[1:]) or out.shape[::2] != right.shape[::2]:
        raise RuntimeError(f"Matrices of shapes {left.shape} and {right.shape} cannot give {out.shape}.")
    shared = right.stride(0) == 0  # Then one tall product serves the whole stack.
    if also is not None and (shared or (also.shape, also.stride()[1:]) != (out.shape, out.stride()[1:])):
        raise RuntimeError("A term to add must be laid out as each result is.")
    if also is None and not shared and dots.pays(left, right):
        dots.add_dots(out, left, right, adding)
    else:
        grids = [(t, *_axes(t.shape, t.stride(), shared and t is not right)) for t in (out, left, right)]
        multiply(*grids[0], *grids[1], *grids[2], adding, also, 0 if also is None else also.stride(0))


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
    """Set a grid to `left @ right`, or add that to it. `also` is a further term, with the same rows and columns."""
    if _cost(out_columns, out_rows, left_rows, left_columns) < _cost(out_rows, out_columns, right_columns, right_rows):
        out_rows, out_columns, left, right = out_columns, out_rows, right, left
        left_stack, right_stack = right_stack, left_stack
        left_rows, left_columns, right_rows, right_columns = right_columns, right_rows, left_columns, left_rows
    height, width, depth = len(out_rows), len(out_columns), len(left_columns)
    in_a_row, packs_rows, turns = _consecutive(out_columns), _consecutive(right_columns), _consecutive(right_rows)
    size = min(depth, _DEPTH) * whole(min(width, _BREADTH))
    # Clients' channels share cache lines, so their matrices take turns on each band of rows.
    together = min(len(out_stack), max(1, _PACKED // size))
    room, spare = aligned(together * size + _ROWS * _WIDE)
    packed, aside = spare + 4 * _ROWS * _WIDE, 0 if in_a_row else spare
    for group in range(0, len(out_stack), together):
        matrices = range(group, min(group + together, len(out_stack)))
        for first in range(0, width, _BREADTH):
            columns = min(_BREADTH, width - first)
            for step in range(0, depth, _DEPTH):
                steps, keep = min(_DEPTH, depth - step), adding or step > 0
                part = (right_rows.ctypes.data + 8 * step, steps, right_columns.ctypes.data + 8 * first, columns)
                for matrix in matrices:
                    _pack(
                        packed + 4 * size * (matrix - group), right + 4 * right_stack[matrix], part, packs_rows, turns
                    )
                for row in range(0, height, _BAND):
                    starts, places = left_rows.ctypes.data + 8 * row, out_rows.ctypes.data + 8 * row
                    for matrix in matrices:
                        apart = also - out + 4 * (matrix * also_step - out_stack[matrix]) if also and not step else 0
                        band(
                            (left + 4 * left_stack[matrix], starts, left_columns.ctypes.data + 8 * step),
                            (out + 4 * out_stack[matrix], places, out_columns.ctypes.data + 8 * first),
                            (packed + 4 * size * (matrix - group), 0),
                            (min(_BAND, height - row), steps, columns),
                            (keep, aside, apart),
                        )
    room[0] = 0  # Numba frees an array after its last use by name.


@helper
def _consecutive(table: np.ndarray) -> bool:
    for index in range(len(table)):  # noqa: SIM110 (Numba cannot compile `all` on a generator)
        if table[index] != table[0] + index:
            return False
    return True


@helper
def _cost(rows: np.ndarray, columns: np.ndarray, packed: np.ndarray, inner: np.ndarray) -> float:
    """Rough cycles with the vectors along `columns`. Entries that are not neighbours move one at a time."""
    depth = len(inner)
    products = -(-len(rows) // _ROWS) * _ROWS * -(-len(columns) // LANES) * depth / 2
    moves = depth * (1 / LANES if _consecutive(packed) else 0.4 if depth >= LANES and _consecutive(inner) else 1.5)
    return products + len(columns) * (moves + len(rows) * -(-depth // _DEPTH) * (0 if _consecutive(columns) else 2))


@helper
def _ahead(table: int, rows: int) -> int:
    """The likely step to the next eight rows. The processor does not foresee it when it visits eight in turn."""
    return _ROWS * (entry(table, min(1, rows - 1)) - entry(table, 0))


@helper
def _pack(packed: int, source: int, part: tuple, in_a_row: bool, turns: bool) -> None:
    """Copy part of a matrix into panels as wide as the tiles, filled up with numbers that reach no result."""
    (rows, height, columns, width), zero, done = part, zeros(LANES), 0
    if not in_a_row and height >= LANES and turns:
        done = height
        for column in range(0, width, LANES):
            panel = column // _WIDE * _WIDE
            breadth = _WIDE if width - panel > LANES else LANES
            for first in range(0, height, LANES):
                row = min(first, height - LANES)
                place = at(packed, height * panel + row * breadth + column - panel)
                transpose(place, breadth, at(source, entry(rows, row)), columns + 8 * column, width - column)
    ahead = _ahead(rows, height)
    for first in range(done, height, _ROWS):
        for column in range(0, width, LANES):
            panel, real = column // _WIDE * _WIDE, min(LANES, width - column)
            breadth = _WIDE if width - panel > LANES else LANES
            for row in range(first, min(first + _ROWS, height)):
                place = at(packed, height * panel + row * breadth + column - panel)
                values = source + 4 * entry(rows, row)
                prefetch(at(values, entry(columns, column) + ahead))
                store(place, load(zero, at(values, entry(columns, column)), real) if in_a_row else zero, LANES)
                for lane in range(0 if in_a_row else real):
                    place[lane] = at(values, entry(columns, column + lane))[0]


@helper
def band(left: tuple, out: tuple, right: tuple, sizes: tuple, how: tuple) -> None:
    """Some rows times a matrix. `left` and `out` are an address, and those of two tables.

    `right` is an address and the step between rows, which are whole vectors; or 0 for packed panels. `how` is
    whether to add to `out`, spare memory if its columns are not neighbours, and the bytes from it to a further term.
    """
    (height, steps, width), (packed, stride) = sizes, right
    for row in range(0, height, _ROWS):
        for column in range(0, width, _WIDE):
            reads, writes = (left[0], left[1] + 8 * row, left[2]), (out[0], out[1] + 8 * row, out[2] + 8 * column)
            panel = packed + 4 * column * (1 if stride else steps)
            tile = (min(_ROWS, height - row), steps, min(_WIDE, width - column))
            if width - column > LANES:
                _tile(zeros(_WIDE), stride or _WIDE, reads, writes, panel, tile, how)
            else:
                _tile(zeros(LANES), stride or LANES, reads, writes, panel, tile, how)


@helper
def _tile(zero: Any, breadth: int, left: tuple, out: tuple, panel: int, sizes: tuple, how: tuple) -> None:
    """Eight rows times one panel. Where there are fewer rows, the last is repeated and not written."""
    (source, starts, inner), (target, places, columns) = left, out
    (rows, steps, real), (keep, aside, apart) = sizes, how
    a0, a1 = at(source, entry(starts, 0)), at(source, entry(starts, min(1, rows - 1)))
    a2, a3 = at(source, entry(starts, min(2, rows - 1))), at(source, entry(starts, min(3, rows - 1)))
    a4, a5 = at(source, entry(starts, min(4, rows - 1))), at(source, entry(starts, min(5, rows - 1)))
    a6, a7 = at(source, entry(starts, min(6, rows - 1))), at(source, entry(starts, min(7, rows - 1)))
    c0 = c1 = c2 = c3 = c4 = c5 = c6 = c7 = zero
    for step in range(steps):
        k, b = entry(inner, step), load(zero, at(panel, step * breadth), _WIDE)
        c0, c1 = fused(full(zero, a0[k]), b, c0), fused(full(zero, a1[k]), b, c1)
        c2, c3 = fused(full(zero, a2[k]), b, c2), fused(full(zero, a3[k]), b, c3)
        c4, c5 = fused(full(zero, a4[k]), b, c4), fused(full(zero, a5[k]), b, c5)
        c6, c7 = fused(full(zero, a6[k]), b, c6), fused(full(zero, a7[k]), b, c7)
    sums, start = (c0, c1, c2, c3, c4, c5, c6, c7), target + 4 * entry(columns, 0)
    if aside:
        for row in range(_ROWS):
            store(at(aside, row * _WIDE), sums[row], _WIDE)
        for lane in range(real):
            start = target + 4 * entry(columns, lane)
            for row in range(rows):
                place = at(start, entry(places, row))
                place[0] = at(aside, row * _WIDE + lane)[0] + (place[0] if keep else np.float32(0))
                if apart:
                    place[0] += at(start + apart, entry(places, row))[0]
        return
    ahead = _ahead(places, rows)
    for row in range(_ROWS):
        if row < rows:
            place = at(start, entry(places, row))
            prefetch(at(start, entry(places, row) + ahead))
            if real > LANES:
                prefetch(at(start, entry(places, row) + ahead + LANES))
            total = sums[row] + load(zero, place, real) if keep else sums[row]
            if apart:
                prefetch(at(start + apart, entry(places, row) + ahead))
                prefetch(at(start + apart, entry(places, row) + ahead + LANES))
                total = total + load(zero, at(start + apart, entry(places, row)), real)
            store(place, total, real)


@kernel
def copy_rows(
    out: int, out_stack: np.ndarray, out_rows: np.ndarray, source: int, stack: np.ndarray, rows: np.ndarray, width: int
) -> None:
    """Copy between two grids whose columns are neighbours."""
    zero = zeros(LANES)
    for first in range(0, len(rows), 1024):
        for matrix in range(len(stack)):
            for lane in range(0, width, LANES):
                target, start = out + 4 * (out_stack[matrix] + lane), source + 4 * (stack[matrix] + lane)
                for row in range(first, min(first + 1024, len(rows))):
                    values = load(zero, at(start, rows[np.uintp(row)]), width - lane)
                    store(at(target, out_rows[np.uintp(row)]), values, width - lane)
