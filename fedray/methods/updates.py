"""A step's updates are seen together here, as the rows of a matrix that is never built unless a user asks for it.

Most robust rules are weighted sums whose weights follow from the rows' inner products. They read memory twice.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from threadpoolctl import threadpool_limits

from fedray.base.layout import Layout
from fedray.base.vectors import Vector, finite, read_only

_ENTRIES_IN_A_BLOCK = 2**17
"""A block of the matrix with so many entries stays in a core's cache."""
_BLOCKS_IN_A_TASK = 32
_MOST_THREADS = 8
_MOST_ENTRIES_IN_FLOAT64 = 2**24


@dataclass(frozen=True)
class Updates:
    """Each of `clients`, `sizes` and `weights` has an entry for each update."""

    vectors: list[Vector]
    clients: np.ndarray
    sizes: np.ndarray
    weights: np.ndarray
    """These are the weighting's shares, which sum to 1."""
    layout: Layout
    rng: np.random.Generator
    name: str = "delta"
    """The rows are the changes of the parameters (`delta`) or of the `buffers`, or Elastic's `sensitivity`."""
    state: dict[str, Vector] = field(default_factory=dict)
    """A vector that is put here is kept for the next step."""
    mixing: np.ndarray | None = None
    """If it is given, the rows are `mixing @ vectors`."""

    def __len__(self) -> int:
        return len(self.vectors if self.mixing is None else self.mixing)

    @cached_property
    def deltas(self) -> np.ndarray:
        """This is the whole matrix, as updates × entries."""
        return read_only(self._mixed(np.stack(self.vectors)))

    def mixed(self, mixing: np.ndarray) -> Self:
        """Give the updates whose rows are `mixing @ rows`."""
        mixed = replace(self, mixing=mixing if self.mixing is None else mixing @ self.mixing)
        if "_products" in vars(self):
            vars(mixed)["_products"] = self._products
        return mixed

    def with_row(self, vector: Vector) -> Self:
        """Give these updates followed by one more."""
        mixing = self.mixing
        if mixing is not None:
            mixing = np.pad(mixing, (0, 1))
            mixing[-1, -1] = 1
        return replace(self, vectors=[*self.vectors, vector], mixing=mixing)

    def products(self) -> np.ndarray:
        """Give the inner product of each row with each."""
        return self._products if self.mixing is None else self.mixing @ self._products @ self.mixing.T

    def squared_distances(self) -> np.ndarray:
        products = self.products()
        squares = np.diag(products)
        return np.maximum(squares[:, None] + squares - 2 * products, 0)

    def distances_from(self, weights: np.ndarray) -> np.ndarray:
        """Give each row's distance from `weights @ rows`."""
        products = self.products()
        with_rows = products @ weights
        return np.sqrt(np.maximum(weights @ with_rows - 2 * with_rows + np.diag(products), 0))

    def unmixed(self, weights: np.ndarray) -> np.ndarray:
        """Turn weights of the rows into weights of the vectors."""
        return weights if self.mixing is None else weights @ self.mixing

    def weighted_sum(self, weights: np.ndarray) -> Vector:
        factors = self.unmixed(weights)
        used = np.flatnonzero(factors)
        if not len(used):
            return np.zeros(len(self.vectors[0]), np.float32)
        rows = replace(self, vectors=[self.vectors[row] for row in used], mixing=None)
        return rows.by_coordinate(lambda block: factors[used].astype(np.float32) @ block)

    def by_coordinate(self, rule: Callable[[np.ndarray], np.ndarray]) -> Vector:
        """Apply a rule that turns a block of rows × some entries into one value for each entry."""
        result = np.empty(len(self.vectors[0]), np.float32)

        def fill(blocks: Iterator[tuple[slice, np.ndarray]]) -> None:
            for entries, block in blocks:
                result[entries] = rule(self._mixed(block))

        self._in_tasks(fill, np.float32)
        return result

    def sample(self, most_entries: int) -> np.ndarray:
        """Give evenly spaced columns of the matrix."""
        stride = len(self.vectors[0]) // most_entries | 1
        return self._mixed(np.stack([vector[::stride] for vector in self.vectors]))

    @cached_property
    def _products(self) -> np.ndarray:
        def of_task(blocks: Iterator[tuple[slice, np.ndarray]]) -> np.ndarray:
            return sum((block @ block.T for _, block in blocks), np.zeros((len(self.vectors),) * 2))

        if len(self.vectors) * len(self.vectors[0]) > _MOST_ENTRIES_IN_FLOAT64:
            products = np.sum(self._in_tasks(of_task, np.float32), axis=0)
            if finite(products):  # A bad client can send values whose squares pass float32's range.
                return products
        return np.sum(self._in_tasks(of_task, np.float64), axis=0)

    def _mixed(self, rows: np.ndarray) -> np.ndarray:
        return rows if self.mixing is None else self.mixing.astype(np.float32) @ rows

    def _in_tasks[T](self, work: Callable[[Iterator[tuple[slice, np.ndarray]]], T], dtype: type) -> list[T]:
        """The tasks follow from the matrix's shape alone, so the number of threads changes no bit."""
        length = len(self.vectors[0])
        width = max(2048, _ENTRIES_IN_A_BLOCK // len(self.vectors) // 16 * 16)
        span = width * _BLOCKS_IN_A_TASK

        def blocks(first: int) -> Iterator[tuple[slice, np.ndarray]]:
            room: np.ndarray = np.empty(len(self.vectors) * width, dtype)
            for start in range(first, min(first + span, length), width):
                parts = [vector[start : start + width] for vector in self.vectors]
                block = np.concatenate(parts, out=room[: len(parts) * len(parts[0])])
                yield slice(start, start + width), block.reshape(len(parts), -1)

        def task(first: int) -> T:
            with np.errstate(all="ignore"):
                return work(blocks(first))

        threads = min(_MOST_THREADS, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1)
        with threadpool_limits(1, "blas"), ThreadPoolExecutor(threads) as pool:
            return list(pool.map(task, range(0, length, span)))
