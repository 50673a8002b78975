"""Tables of offsets tell a kernel where the entries of a matrix lie, so that they may lie anywhere in a tensor."""

import functools
from typing import NamedTuple

import numpy as np


class Grid(NamedTuple):
    """Entry (i, j) of matrix s lies `stack[s] + rows[i] + columns[j]` floats past a tensor's first entry."""

    stack: np.ndarray
    rows: np.ndarray
    columns: np.ndarray

    def transposed(self) -> "Grid":
        return Grid(self.stack, self.columns, self.rows)


class Rows(NamedTuple):
    """This is a grid whose columns are neighbours in memory, so that they need no table."""

    stack: np.ndarray
    rows: np.ndarray


@functools.lru_cache(512)
def offsets(counts: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    """Return the offset of each entry of a strided block, with the last axis varying fastest."""
    along_axes = (np.arange(count) * stride for count, stride in zip(counts, strides, strict=True))
    return functools.reduce(np.add.outer, along_axes, np.zeros(1, np.intp)).ravel()


def line(count: int, step: int = 1) -> np.ndarray:
    """Return `count` offsets that are `step` apart."""
    return offsets((count,), (step,))
